import sys

from wisemae_ray.cli import main

sys.exit(main())
