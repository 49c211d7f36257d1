"""Connect to Ray, embedded or on a cluster, and learn what hardware it has."""

import logging
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.console import log
from wisemae_ray.errors import InputError, StorageError
from wisemae_ray.runtime.embedded import start_embedded
from wisemae_ray.workspace.files import as_path, write_bytes

_QUIET_AND_PROMPT = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Every Ray Data actor pool sets off a harmless error otherwise.
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # A restart may count on a node whose loss is not known yet, and waits this long for it.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30",
}
_WAITING_MESSAGE_EVERY_S = 60
_LEAST_TEMPORARY_MB = 50


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What Ray offers now. On a cluster, more may come."""

    device: str  # "cpu" or "cuda"
    cpus: int
    gpus: int
    nodes: int  # Those that can run work on `device`.
    node_cpus: int  # The fewest CPUs that one of them has.
    node_gpus: int
    embedded: bool


@dataclass
class _Connection:
    ours: bool = False
    embedded: bool = False
    checked_workspace: UPath | None = None


_connection = _Connection()


def in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def uses_cluster() -> bool:
    """Tell, without starting anything, whether work would go to a Ray that someone else started."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return not _connection.embedded
    return in_job() or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def has_local_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def check_device(config: Config) -> None:
    if config.device == "cuda" and not uses_cluster() and not has_local_gpu():
        raise InputError(
            "device is cuda, but PyTorch finds no NVIDIA GPU on this machine. "
            "Use --device cpu, or send the job to a cluster with `ray job submit`."
        )


def connect(config: Config, wants_gpu: bool = True) -> Hardware:
    """Start or join Ray, once in a process, and wait until it has a worker for this stage.

    A stage with `wants_gpu` false gets CPUs only, unless the settings say `cuda`.
    """
    device = resolve_device(config)
    if not wants_gpu and config.device == "auto":
        device = "cpu"
    resource = "GPU" if device == "cuda" else "CPU"
    while not (nodes := _nodes_with(resource)):
        _wait_for(resource)
    if not _connection.embedded:
        _check_workspace_is_shared(as_path(config.out))
    cpus, gpus = ([int(node.get(name, 0)) for node in nodes] for name in ("CPU", "GPU"))
    return Hardware(
        device=device,
        cpus=sum(cpus),
        gpus=sum(gpus) if device == "cuda" else 0,
        nodes=len(nodes),
        node_cpus=min(cpus),
        node_gpus=min(gpus) if device == "cuda" else 0,
        embedded=_connection.embedded,
    )


def resolve_device(config: Config) -> str:
    """Turn `auto` into `cuda` if Ray has GPUs or its autoscaler can get some, and else into `cpu`."""
    check_device(config)
    _start()
    if config.device != "auto":
        return config.device
    if _connection.embedded:
        return "cuda" if _nodes_with("GPU") and has_local_gpu() else "cpu"
    return "cuda" if _nodes_with("GPU") or can_start_gpus(Path.home() / "ray_bootstrap_config.yaml") else "cpu"


def can_start_gpus(cluster_file: Path) -> bool:
    """Read the copy of its settings that `ray up` leaves on the head. Ray has no call that tells."""
    settings = yaml.safe_load(cluster_file.read_bytes()) if cluster_file.exists() else {}
    kinds = settings.get("available_node_types", {}).values()
    return any(kind.get("resources", {}).get("GPU") and kind.get("max_workers", 1) for kind in kinds)


def disconnect() -> None:
    """Stop the embedded Ray and all its processes, or leave the cluster. A user's own connection stays."""
    if _connection.ours:
        import ray

        _connection.ours = _connection.embedded = False
        ray.shutdown(wait_for_processes=True)


def _start() -> None:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    _check_temporary_space()
    environment = {name: os.environ.setdefault(name, value) for name, value in _QUIET_AND_PROMPT.items()}
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    _connection.embedded, _connection.ours, _connection.checked_workspace = not uses_cluster(), True, None
    address = os.environ.get("RAY_ADDRESS", "this job's head")
    log.info("Starting Ray on this machine" if _connection.embedded else f"Joining the Ray cluster at {address}")
    with _without_native_stderr():  # Ray announces the log level that it was given.
        if _connection.embedded:
            start_embedded(environment, **options)
        else:
            import ray

            ray.init(**options)

    from ray._private import worker

    # Ray prints each worker's death to stdout, whatever the options say. Our own messages name the cause.
    worker._worker_logs_enabled = False


def _check_temporary_space() -> None:
    """Without room for its logs, Ray hangs or dies without a word."""
    # Python passes over a full TMPDIR, and Ray does not.
    for folder in (tempfile.gettempdir(), os.environ.get("TMPDIR", ""), os.environ.get("RAY_TMPDIR", "")):
        if os.path.isdir(folder) and shutil.disk_usage(folder).free < _LEAST_TEMPORARY_MB * 1e6:
            raise StorageError(
                f"The temporary folder {folder} has under {_LEAST_TEMPORARY_MB} MB free. "
                "Free some space, or point TMPDIR to a larger disk."
            )


@contextmanager
def _without_native_stderr() -> Iterator[None]:
    with open(os.dup(2), "wb") as original, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def _nodes_with(resource: str) -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource, 0) >= 1]


def _wait_for(resource: str) -> None:
    """Ask the autoscaler for a node, by a task that needs one."""
    import ray

    request = ray.remote(num_cpus=1, num_gpus=int(resource == "GPU"))(_nothing).remote()
    while True:
        log.info("Waiting for the cluster to start a worker with a %s", resource)
        if ray.wait([request], timeout=_WAITING_MESSAGE_EVERY_S)[0]:
            return


def _nothing() -> None:
    pass


def _check_workspace_is_shared(out: UPath) -> None:
    if _connection.checked_workspace == out:
        return
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    marker = out / f".shared-{uuid.uuid4().hex}"
    write_bytes(marker, b"")
    try:
        look = ray.remote(num_cpus=0)(_can_see)
        # Soft, so that a node which leaves meanwhile fails nothing.
        answers = {
            node["NodeID"]: look.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            ).remote(marker)
            for node in ray.nodes()
            if node["Alive"]
        }
        blind = [node for node in ray.nodes() if node["NodeID"] in answers and not ray.get(answers[node["NodeID"]])]
    finally:
        marker.unlink()
    if blind:
        raise unreachable_workspace(out, blind[0]["NodeManagerHostname"])
    _connection.checked_workspace = out


def _can_see(path: UPath) -> bool:
    try:
        return path.exists()
    except OSError:
        return False


def unreachable_workspace(path: UPath, host: str) -> InputError:
    return InputError(
        f"{path} cannot be reached from the node {host}. "
        "Set out to a bucket (s3://, gs://) that all nodes may use, or to a folder that all nodes mount."
    )
