"""Connect to Ray, embedded or on a cluster, and learn what hardware it has."""

import logging
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.console import log, log_once
from wisemae_ray.errors import InputError, RunError, StorageError
from wisemae_ray.runtime import ray_internals
from wisemae_ray.runtime.capacity import Hardware, NodeGroup, Resources, amount, fitting, in_words, without_memory
from wisemae_ray.runtime.embedded import start_embedded
from wisemae_ray.runtime.worker_output import log_worker_output
from wisemae_ray.workspace.files import as_path, write_bytes

_QUIET_AND_PROMPT = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Every Ray Data actor pool sets off a harmless error otherwise.
    "RAY_DEDUP_LOGS": "0",  # It would drop lines from the workers' tracebacks.
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # A restart may count on a node whose loss is not known yet, and waits this long for it.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30",
}
_SMALLEST_WORKER = {"cpu": {"CPU": 1}, "cuda": {"GPU": 1}}
_WAITING_MESSAGE_EVERY_S = 30
_PATIENCE_S = 300  # For a node to join a cluster that has no autoscaler.
_SETTLING_S = 5  # For the last stage's workers to give back what they held.
_LEAST_TEMPORARY_MB = 50


@dataclass
class _Connection:
    ours: bool = False
    embedded: bool = False
    checked_workspace: UPath | None = None
    auto_device: str | None = None
    groups: list[NodeGroup] | None = None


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
    """Start or join Ray, once in a process, and wait until it has a node for this stage.

    A stage with `wants_gpu` false gets CPUs only, unless the settings say `cuda`.
    """
    device = resolve_device(config)
    hardware = _wait_until("cpu" if not wants_gpu and config.device == "auto" else device, lambda found: found.total)
    if not _connection.embedded:
        _check_workspace_is_shared(as_path(config.out))
    log.debug("%s", hardware)
    return hardware


def resolve_device(config: Config) -> str:
    """Turn `auto` into `cuda` if Ray has GPUs or its autoscaler can get some, and else into `cpu`. Once a command."""
    check_device(config)
    _start()
    if not _connection.auto_device:
        ray_internals.divert_worker_output(_take_worker_output)
        _connection.groups = [] if _connection.embedded else ray_internals.startable_groups()
        _connection.auto_device = config.device if config.device != "auto" else _choose_device(config)
    return _connection.auto_device if config.device == "auto" else config.device


def _choose_device(config: Config) -> str:
    if _connection.groups is None and not look("cuda").total:
        _wait_until("cpu", lambda found: found.total)  # A head alone says nothing of the workers to come.
    has_gpus = look("cuda").total or any(group.resources.get("GPU") for group in _connection.groups or [])
    if has_gpus and _connection.embedded:
        return local_device(config)
    if not has_gpus and not _connection.embedded:
        log.info("The cluster has no GPU, and none that it is known to start, so this command uses CPUs.")
    return "cuda" if has_gpus else "cpu"


def local_device(config: Config) -> str:
    if config.device != "cpu" and has_local_gpu():
        return "cuda"
    if config.device == "auto" and shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        log_once("This machine has NVIDIA's driver, but PyTorch finds no GPU that it can use, so the CPU is used.")
    return "cpu"


def forget_device() -> None:
    """Let the next command decide anew."""
    _connection.auto_device = None


def look(device: str) -> Hardware:
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"] and fitting(_SMALLEST_WORKER[device], [node["Resources"]])]
    free = ray_internals.free_by_node()
    return Hardware(
        device=device,
        embedded=_connection.embedded,
        total=[node["Resources"] for node in nodes],
        free=[free.get(node["NodeID"], {}) for node in nodes],
        groups=_connection.groups,
    )


def wait_for_room(device: str) -> Hardware:
    """Return the hardware once it has room for a worker."""

    def has_room(hardware: Hardware) -> int:
        return fitting(_SMALLEST_WORKER[device], hardware.free)

    while True:
        deadline = time.monotonic() + _SETTLING_S
        while _is_in_use(hardware := look(device)) and time.monotonic() < deadline:
            time.sleep(0.1)
        if has_room(hardware):
            return hardware
        _wait_until(device, has_room)


def _is_in_use(hardware: Hardware) -> bool:
    return any(amount(name, hardware.free) < amount(name, hardware.total) for name in ("CPU", "GPU"))


def _wait_until(device: str, is_enough: Callable[[Hardware], object]) -> Hardware:
    """Meanwhile, ask the autoscaler for a node, by a task that needs one."""
    import ray

    request = _SMALLEST_WORKER[device]
    wait, task = Wait(request, quiet_s=0), None
    try:
        while not is_enough(hardware := look(device)):
            wait.check()
            if task is None or ray.wait([task], timeout=0)[0]:
                task = ray.remote(num_cpus=request.get("CPU", 0), num_gpus=request.get("GPU", 0))(_nothing).remote()
            time.sleep(1)
    finally:
        if task and ray.is_initialized():  # After a Ctrl-C has stopped Ray, this call would start a default one.
            ray.cancel(task)
    return hardware


class Wait:
    """While a stage has no worker, say what it asks for and what is free. Fail if that can never come."""

    def __init__(self, request: Resources, quiet_s: float = _WAITING_MESSAGE_EVERY_S) -> None:
        self._request = request
        self._fitted_at = time.monotonic()
        self._due = self._fitted_at + quiet_s

    def check(self, has_worker: Callable[[], bool] = bool) -> None:
        """Call this often. It does little most of the time."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _WAITING_MESSAGE_EVERY_S
        if has_worker():
            self._fitted_at = now
            return
        hardware = look("cuda" if self._request.get("GPU") else "cpu")
        asked = f"a worker with {in_words(self._request)}"
        free = " and ".join(
            f"{amount(name, hardware.free)} of {amount(name, hardware.total)} {words}"
            for name, words in (("GPU", "GPUs"), ("CPU", "cores"))
            if name in self._request
        )
        groups = [group.resources for group in hardware.groups or []]
        if fitting(self._request, hardware.total) or fitting(without_memory(self._request), groups):
            self._fitted_at = now
        elif hardware.groups is not None:
            raise InputError(f"No node that Ray has or can start holds {asked}. Add one, or change --device.")
        elif now - self._fitted_at >= _PATIENCE_S:
            raise RunError(
                f"For {_PATIENCE_S} s no node could hold {asked}, and no autoscaler is known that would start one. "
                "Add such a node, or change --device. Finished work is kept."
            )
        log.info("Waiting for %s to start %s. Free: %s.", "Ray" if hardware.embedded else "the cluster", asked, free)


def _take_worker_output(batch: dict[str, Any]) -> bool:
    """A Ray that the user started goes on printing as they set it up."""
    log_worker_output(batch)
    return _connection.ours


def disconnect() -> None:
    """Stop the embedded Ray and all its processes, or leave the cluster. A user's own connection stays."""
    if _connection.ours:
        import ray

        try:
            ray.shutdown(wait_for_processes=True)
        finally:
            _connection.ours = _connection.embedded = False
            forget_device()


def _start() -> None:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    _check_temporary_space()
    os.environ.update({name: value for name, value in _QUIET_AND_PROMPT.items() if name not in os.environ})
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": True}
    _connection.embedded, _connection.ours, _connection.checked_workspace = not uses_cluster(), True, None
    address = os.environ.get("RAY_ADDRESS", "this job's head")
    log.info("Starting Ray on this machine" if _connection.embedded else f"Joining the Ray cluster at {address}")
    with _without_native_stderr():  # Ray announces the log level that it was given.
        if _connection.embedded:
            start_embedded(**options)
        else:
            import ray

            ray.init(**options)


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
