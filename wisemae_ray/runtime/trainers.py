"""Run pretraining jobs under Ray Train: several at once if they fit, each restarted when a worker is lost.

Ray Train's controller imports this file too. Only the workers need torch, so it is imported inside functions.
"""

import logging
import queue
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from wisemae_ray.config.root import Config
from wisemae_ray.console import log, progress
from wisemae_ray.errors import RunError, StorageError, WorkerError, is_machines_fault
from wisemae_ray.pretraining.job import PROBE_SUMMARY, PretrainJob, is_finished
from wisemae_ray.pretraining.schedule import batch_size, total_steps
from wisemae_ray.runtime.capacity import TrainingGroup, in_words
from wisemae_ray.runtime.cluster import Wait, connect, wait_for_room
from wisemae_ray.runtime.collector import collect_less_often
from wisemae_ray.runtime.ray_internals import drop_dashboard_callback, found_no_room, has_live_actor
from wisemae_ray.runtime.worker_output import report_to_driver
from wisemae_ray.workspace.files import read_json
from wisemae_ray.workspace.keys import Result
from wisemae_ray.workspace.locks import exclusive

_MOST_FRUITLESS_STARTS = 3
_MOST_CPU_TRAINERS = 4
_POLL_S = 0.5
_PATIENCE_WITH_PEERS = timedelta(minutes=30)  # As in Ray's TorchConfig.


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
    waits: list[Wait] = []

    def take_turns() -> None:
        while pretraining := waiting.get():
            begun[pretraining.result.key] = pretraining
            try:
                pretraining.result.begin()  # Unlike the lock, this names a workspace that cannot be written.
                with exclusive(pretraining.job.folder), pretraining.result.working():
                    if not is_finished(pretraining.job.folder):  # Another command may have done it meanwhile.
                        _train(config, pretraining, hardware.device, at_once, waits)
            except Exception as error:
                failures[pretraining.result.key] = error

    threads = [threading.Thread(target=take_turns, daemon=True) for _ in range(at_once)]
    states = {pretraining.result.key: _state(pretraining) for pretraining in pretrainings}
    earlier = dict(states)
    # Only the workers know how many steps a budget buys, so each such run counts a hundred parts.
    has_budget = any(pretraining.job.settings.hours for pretraining in pretrainings)
    total = sum(100 if has_budget else pretraining.steps for pretraining in pretrainings)

    def done() -> float:
        return float(sum(state["step"] * (100 / state["steps"] if has_budget else 1) for state in states.values()))

    shown = done()
    warned: set[str] = set()

    def warn(key: str, probed: dict[str, Any]) -> None:
        if probed.get("warning") and key not in warned:
            warned.add(key)
            log.warning("%s%s", f"{key}: " * (len(states) > 1), probed["warning"])

    with progress("pretrain", total, "" if has_budget else "steps", shown) as advance:
        for thread in threads:
            thread.start()
        while running := [thread for thread in threads if thread.is_alive()]:
            running[0].join(_POLL_S)
            for key, pretraining in list(begun.items()):
                has_ended = states[key] != earlier[key] and states[key]["step"] == states[key]["steps"]
                if not has_ended and (state := _state(pretraining))["step"] and state != earlier[key]:
                    states[key] = state | _probed(pretraining)
                    warn(key, states[key])
            for wait in waits[:1]:
                wait.check(partial(has_live_actor, "RayTrainWorker"))
            step = done()
            advance(step - shown, "starting workers" if states == earlier else _describe(list(states.values())))
            shown = step
    for key, pretraining in begun.items():
        if key not in failures and (probed := _probed(pretraining)):
            log.info("%sProbe on validation: %s", f"{key}: " * (len(states) > 1), probed["scores"])
            warn(key, probed)
    return failures


def _state(pretraining: Pretraining) -> dict[str, Any]:
    try:
        return dict(read_json(pretraining.job.folder / "progress.json"))
    except Exception:  # It is not written yet, or the store is failing for now. Neither may end a long training.
        return {"step": 0, "steps": pretraining.steps}


def _probed(pretraining: Pretraining) -> dict[str, Any]:
    try:
        summary = read_json(pretraining.job.folder / PROBE_SUMMARY)
        return {name: summary[name] for name in ("scores", "warning")}
    except Exception:  # As above, or there are no labels.
        return {}


def _describe(states: Sequence[dict[str, Any]]) -> str:
    if len(states) > 1:
        return f"{len(states)} encoders"
    (state,) = states
    speed = f"{state['tiles_per_second']:,.0f} tiles/s, {state['waiting_share']:.0%} waiting"
    probe = f"probe {state['scores']}, " if "scores" in state else ""
    return f"loss {state['loss']:.3f}, {probe}{speed}"


def _train(config: Config, pretraining: Pretraining, device: str, at_once: int, waits: list[Wait]) -> None:
    """Start the workers, and start them again for as long as that gets further: spot machines come and go."""
    fruitless = 0
    while True:
        before = _state(pretraining)["step"]
        hardware = wait_for_room(device)
        batch = batch_size(pretraining.job.settings, pretraining.tiles)
        group = TrainingGroup.plan(hardware, batch, config.workers, at_once)
        waits.append(wait := Wait(group.request))
        try:
            _fit(pretraining, group, hardware.embedded)
            return
        except ray.train.TrainingFailedError as error:
            if found_no_room(error):
                log.info("Ray found no room for workers with %s. Looking again.", in_words(group.request))
                continue
            failures = getattr(error, "worker_failures", {}).values()
            causes = [failure.original() for failure in failures if isinstance(failure, WorkerError)]
            if lasting := next((cause for cause in causes if not _may_pass(cause)), None):
                if remedy := _remedy(lasting):
                    raise RunError(f"Pretraining in {pretraining.job.folder} failed: {lasting}\n{remedy}") from lasting
                raise lasting from None
            fruitless = 0 if _state(pretraining)["step"] > before else fruitless + 1
            if fruitless == _MOST_FRUITLESS_STARTS:
                lost = RunError(f"Pretraining in {pretraining.job.folder} lost a worker {fruitless} times in a row.")
                raise min([*causes, lost], key=lambda cause: not isinstance(cause, StorageError)) from error
            log.warning(
                "A pretraining worker was lost after step %s. Restarting from the last checkpoint, if there is one.",
                f"{_state(pretraining)['step']:,}",
                exc_info=error,
            )
        finally:
            waits.remove(wait)


def _may_pass(error: Exception) -> bool:
    """Tell a failure of storage, or what a worker raises when another is lost. Gloo has no type for that."""
    import torch

    is_lost_peer = isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error)
    return is_lost_peer or (isinstance(error, StorageError | OSError) and not is_machines_fault(error))


def _remedy(cause: BaseException) -> str:
    import torch

    if isinstance(cause, torch.OutOfMemoryError):
        return "Set pretrain.micro_batch, or lower it, and run this again."
    if isinstance(cause, torch.AcceleratorError):
        return "If the GPU is sound, run this again with --pretrain.fused false."
    return ""


def _fit(pretraining: Pretraining, group: TrainingGroup, embedded: bool) -> None:
    log.debug("%s", group)
    train: Any = ray.train  # mypy sees the older Ray Train.
    on_gpu = "GPU" in group.request
    # The job keeps its own checkpoints in the workspace, so Ray Train's folder is scratch.
    with tempfile.TemporaryDirectory(prefix="wisemae-train-") as scratch:
        trainer = DataParallelTrainer(
            _worker,
            train_loop_config={"job": pretraining.job, "threads": group.threads, "on_gpu": on_gpu},
            scaling_config=train.ScalingConfig(
                num_workers=(1, group.workers) if group.elastic else group.workers,
                use_gpu=on_gpu,
                resources_per_worker=group.request,
                placement_strategy="STRICT_PACK" if group.on_one_node else "PACK",
            ),
            backend_config=_FileRendezvous(f"{scratch}/rendezvous") if embedded else _tcp_rendezvous(),
            run_config=train.RunConfig(
                name=pretraining.result.key,
                storage_path=scratch,
                # Ray would try the same request for ever. We plan each start anew.
                failure_config=train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            ),
        )
        if embedded:
            drop_dashboard_callback(trainer)
        trainer.fit()


def _worker(arguments: dict[str, Any]) -> None:
    report_to_driver()
    try:
        import torch
        from ray.train.torch import get_device

        from wisemae_ray.pretraining.loop import pretrain

        device = get_device() if arguments["on_gpu"] else torch.device("cpu")
        if arguments["on_gpu"]:
            torch.cuda.set_device(device)
        pretrain(arguments["job"], device, arguments["threads"])
    except Exception as error:
        log.debug("This worker failed.", exc_info=True)
        raise WorkerError.of(error) from None


def _tcp_rendezvous() -> BackendConfig:
    from ray.train.torch import TorchConfig

    return TorchConfig()


@dataclass
class _FileRendezvous(BackendConfig):
    """Workers on one machine meet through a file, since torch's TCP store listens on all interfaces."""

    file: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvousBackend


class _FileRendezvousBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        on_gpu = worker_group.get_resources_per_worker().get("GPU", 0) > 0
        worker_group.execute(_join_group, backend_config.file, on_gpu)


def _join_group(file: str, on_gpu: bool) -> None:
    collect_less_often()
    import torch

    context = ray.train.get_context()
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=f"file://{file}",
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        timeout=_PATIENCE_WITH_PEERS,
    )
