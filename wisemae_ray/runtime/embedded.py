"""A private Ray on this machine. Users hold patient data, so it stays on loopback and contacts nothing."""

import atexit
import os
import secrets
import shutil
import site
import sys
import tempfile
from pathlib import Path
from typing import Any

from joblib import cpu_count

from wisemae_ray.runtime.ray_internals import lean_node, stay_on_this_machine

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LONGEST_TMPDIR = 35  # Ray adds about 70 bytes for its sockets, whose paths may have 107.
_PRIVATE = {
    # The name misleads: 0 means one machine only, and puts every port on 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would pack the working folder, slides and all.
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


def start_embedded(**options: Any) -> None:
    os.environ.update(_PRIVATE)
    os.environ.setdefault("RAY_worker_niceness", "0")  # At Ray's 15, any other program starves the workers.
    # A token for this run alone, so that no file is written to the user's home.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    if len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TMPDIR:
        os.environ.setdefault("RAY_TMPDIR", "/tmp")

    import ray

    stay_on_this_machine()

    # Unless this file is in HOME, Ray's dashboard process asks the clouds' metadata addresses where it runs.
    private_home = tempfile.mkdtemp(prefix="wisemae-home-")
    atexit.register(shutil.rmtree, private_home, ignore_errors=True)
    Path(private_home, "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = str(Path.home())
    os.environ["HOME"] = private_home
    try:
        with lean_node(workers_home=real_home):  # They need it for credentials and model caches.
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=cpu_count(),  # Ray itself heeds cgroups, but not taskset or Slurm.
                **options,
            )
    finally:
        os.environ["HOME"] = real_home
