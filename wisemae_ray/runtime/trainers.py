"""Run pretraining jobs under Ray Train: several at once if they fit, each restarted when a worker is lost."""

import logging
import queue
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import ray.train
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from wisemae_ray.config.root import Config
from wisemae_ray.console import log, progress
from wisemae_ray.errors import InputError, StorageError, disk_fault, is_machines_fault, storage_errors
from wisemae_ray.pretraining.job import DivergedError, PretrainJob, is_finished
from wisemae_ray.pretraining.schedule import batch_size, total_steps
from wisemae_ray.runtime.cluster import Hardware, connect
from wisemae_ray.workspace.files import read_json
from wisemae_ray.workspace.keys import Result
from wisemae_ray.workspace.locks import exclusive

_MOST_FRUITLESS_STARTS = 3
_FEWEST_TILES_FOR_A_GPU = 128  # Below this share of a batch, another GPU adds little.
_MOST_CPU_TRAINERS = 4
_POLL_S = 0.5


@dataclass(frozen=True)
class Pretraining:
    result: Result
    job: PretrainJob
    tiles: int

    @property
    def steps(self) -> int:
        return total_steps(self.job.settings, self.tiles)


def train_all(config: Config, pretrainings: Sequence[Pretraining]) -> dict[str, Exception]:
    """Train them all, and return the failures by key.

    A trainer only waits for its workers, so each gets a thread here. That holds no CPU of the
    cluster, and leaves Ctrl-C to the main thread.
    """
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    hardware = connect(config)
    fit = hardware.gpus if hardware.device == "cuda" else min(hardware.cpus, _MOST_CPU_TRAINERS)
    at_once = min(len(pretrainings), config.sweep.max_concurrent or fit)
    at_once = min(at_once, hardware.gpus or hardware.cpus) if hardware.embedded else at_once
    waiting: queue.SimpleQueue[Pretraining | None] = queue.SimpleQueue()
    for item in [*pretrainings, *[None] * at_once]:
        waiting.put(item)
    begun: dict[str, Pretraining] = {}
    failures: dict[str, Exception] = {}

    def take_turns() -> None:
        while pretraining := waiting.get():
            begun[pretraining.result.key] = pretraining
            try:
                pretraining.result.begin()  # Unlike the lock, this names a workspace that cannot be written.
                with exclusive(pretraining.job.folder), pretraining.result.working():
                    if not is_finished(pretraining.job.folder):  # Another command may have done it meanwhile.
                        _train(config, pretraining, at_once)
            except Exception as error:
                failures[pretraining.result.key] = error

    threads = [threading.Thread(target=take_turns, daemon=True) for _ in range(at_once)]
    states = {pretraining.result.key: _state(pretraining) for pretraining in pretrainings}
    earlier, warned = dict(states), set[str]()
    shown = sum(state["step"] for state in states.values())
    with progress("pretrain", sum(pretraining.steps for pretraining in pretrainings), "steps", shown) as advance:
        for thread in threads:
            thread.start()
        while running := [thread for thread in threads if thread.is_alive()]:
            running[0].join(_POLL_S)
            for key, pretraining in list(begun.items()):
                has_ended = states[key] != earlier[key] and states[key]["step"] == pretraining.steps
                if not has_ended and (state := _state(pretraining))["step"] and state != earlier[key]:
                    states[key] = state
                    _pass_on(state["warnings"], warned)
            step = sum(state["step"] for state in states.values())
            advance(step - shown, _describe(*states.values()) if len(states) == 1 else f"{len(states)} encoders")
            shown = step
    return failures


def _state(pretraining: Pretraining) -> dict[str, Any]:
    try:
        return dict(read_json(pretraining.job.folder / "progress.json"))
    except Exception:  # It is not written yet, or the store is failing for now. Neither may end a long training.
        return {"step": 0}


def _pass_on(warnings: list[str], warned: set[str]) -> None:
    for warning in warnings:
        if warning not in warned:
            warned.add(warning)
            log.warning("%s", warning)


def _describe(state: dict[str, Any]) -> str:
    if not state["step"]:
        return "starting workers"
    return f"loss {state['loss']:.3f}, {state['tiles_per_second']:,.0f} tiles/s, {state['waiting_share']:.0%} waiting"


def _train(config: Config, pretraining: Pretraining, at_once: int) -> None:
    """Start the workers, and start them again for as long as that gets further: spot machines come and go."""
    fruitless = 0
    while True:
        before = _state(pretraining)["step"]
        try:
            _fit(config, pretraining, connect(config), at_once)
            return
        except ray.train.TrainingFailedError as error:
            causes = getattr(error, "worker_failures", {}).values()
            for cause in causes:
                if isinstance(cause, InputError | DivergedError) or disk_fault(cause):
                    raise cause from None
                if is_machines_fault(cause):
                    raise RuntimeError(
                        f"Pretraining in {pretraining.job.folder} failed: {cause}{_remedy(cause)}"
                    ) from None
            fruitless = 0 if _state(pretraining)["step"] > before else fruitless + 1
            if fruitless == _MOST_FRUITLESS_STARTS:
                if outage := next((cause for cause in causes if isinstance(cause, StorageError)), None):
                    raise outage from None
                raise RuntimeError(f"Pretraining in {pretraining.job.folder} failed. {error}") from error
            log.warning("A pretraining worker was lost. Going on from the last checkpoint.")


def _remedy(cause: BaseException) -> str:
    if isinstance(cause, torch.OutOfMemoryError):
        return "\nSet pretrain.micro_batch, or lower it, and run this again."
    if isinstance(cause, torch.AcceleratorError):
        return "\nIf the GPU is sound, run this again with --pretrain.fused false."
    return ""


def _fit(config: Config, pretraining: Pretraining, hardware: Hardware, at_once: int) -> None:
    job = pretraining.job
    workers, threads = _workers_and_cores(config, pretraining, hardware, at_once)
    on_gpu = hardware.device == "cuda"
    # On a cluster the group is elastic: it starts with what there is, and takes nodes as they join.
    size: Any = workers if hardware.embedded or workers == 1 else (1, workers)
    resources = {"CPU": threads, "GPU": int(on_gpu)}
    # The job keeps its own checkpoints in the workspace, so Ray Train's folder is scratch.
    with tempfile.TemporaryDirectory(prefix="wisemae-train-") as scratch:
        trainer = (_EmbeddedTrainer if hardware.embedded else TorchTrainer)(
            _worker,
            train_loop_config={"job": job, "threads": threads, "on_gpu": on_gpu},
            scaling_config=ray.train.ScalingConfig(num_workers=size, use_gpu=on_gpu, resources_per_worker=resources),
            torch_config=_FileRendezvous(file=f"{scratch}/rendezvous") if hardware.embedded else TorchConfig(),
            run_config=ray.train.RunConfig(name=pretraining.result.key, storage_path=scratch),
        )
        trainer.fit()


def _workers_and_cores(config: Config, pretraining: Pretraining, hardware: Hardware, at_once: int) -> tuple[int, int]:
    """A worker to a GPU. On CPU, a worker to a node unless `workers` asks for more."""
    batch = batch_size(pretraining.job.settings, pretraining.tiles)
    if hardware.device == "cuda":
        wanted = config.workers or max(1, batch // _FEWEST_TILES_FOR_A_GPU)
        cpus = hardware.node_cpus // hardware.node_gpus
    else:
        wanted = config.workers or hardware.nodes
        cpus = min(hardware.node_cpus, hardware.cpus // (wanted * at_once))
    workers = min(wanted, (hardware.gpus or hardware.cpus) // at_once) if hardware.embedded else wanted
    return max(1, min(workers, batch)), max(1, cpus)


def _worker(arguments: dict[str, Any]) -> None:
    from wisemae_ray.pretraining.loop import pretrain

    device = ray.train.torch.get_device() if arguments["on_gpu"] else torch.device("cpu")
    with storage_errors():
        pretrain(arguments["job"], device, arguments["threads"])


class _EmbeddedTrainer(TorchTrainer):
    """Leaves out a cleaner that needs the dashboard. Looking for one, it holds up the end of a run by 12 s."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]  # mypy sees the older Ray Train.
        return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]


@dataclass
class _FileRendezvous(TorchConfig):
    """Workers on one machine meet through a file, since torch's TCP store listens on all interfaces."""

    file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvousBackend


class _FileRendezvousBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        on_gpu = worker_group.get_resources_per_worker().get("GPU", 0) > 0
        worker_group.execute(_join_group, backend_config.file, on_gpu, backend_config.timeout_s)


def _join_group(file: str, on_gpu: bool, timeout_s: int) -> None:
    context = ray.train.get_context()
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=f"file://{file}",
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        timeout=timedelta(seconds=timeout_s),
    )
