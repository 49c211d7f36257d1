"""The entry point for `ray job submit`. It takes the command and the settings that `wisemae` takes.

ray job submit --runtime-env jobs/runtime_env.yaml -- python -m jobs.wisemae_job run --slides ... --out ...
"""

import sys

from wisemae_ray.cli import main

sys.exit(main())
