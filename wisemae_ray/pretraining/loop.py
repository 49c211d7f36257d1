"""A pretraining from its first step, or its last checkpoint, to its encoder folder. Every worker runs this."""

import copy
import time
from contextlib import ExitStack, closing

import cv2
import psutil
import torch

from wisemae_ray.allocator import keep_freed_memory
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.budget import affordable_steps
from wisemae_ray.pretraining.checkpoints import CheckpointWriter, all_finite, load_latest
from wisemae_ray.pretraining.distributed import DistributedContext
from wisemae_ray.pretraining.history import StepHistory, Timestamp
from wisemae_ray.pretraining.job import DivergedError, PretrainJob, check_job
from wisemae_ray.pretraining.loader import Loader, sample_tiles
from wisemae_ray.pretraining.logs import Logs
from wisemae_ray.pretraining.method import build_method
from wisemae_ray.pretraining.probing import RunningProbe
from wisemae_ray.pretraining.randomness import Purpose, seeded_rng
from wisemae_ray.pretraining.schedule import batch_size, learning_rate, total_steps
from wisemae_ray.pretraining.shard_reader import ShardReader
from wisemae_ray.pretraining.trainer import Trainer

_CHECKPOINT_EVERY_S = 600


def pretrain(job: PretrainJob, device: torch.device, threads: int) -> None:
    """Train with the other workers of the default process group, or alone if there is none."""
    torch.set_num_threads(threads if device.type == "cpu" else 1)
    if device.type == "cpu":
        keep_freed_memory()
    cv2.setNumThreads(0)  # The loader has its own threads.
    context, reader = DistributedContext.current(), ShardReader(job.shards)
    memory_bytes = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    check_job(job.settings, job.tile_px, reader.tiles, memory_bytes)
    trainer, loader, history = _start(job, reader, threads, context, device)
    remaining = range(len(history.rows), history.steps)
    with ExitStack() as resources:
        batches = resources.enter_context(closing(loader.batches(remaining, threads, device)))
        monitor = _Monitor(job, trainer, history, device, resources) if context.rank == 0 else None
        for done in remaining:
            asked = Timestamp(device)
            batch = next(batches)
            ready = Timestamp(device)
            lr = learning_rate(job.settings, done, history.steps)
            history.add(trainer.step(batch, lr), lr, asked, ready)
            if monitor:
                monitor.after(done + 1)
        history.finish()
    if not all_finite(trainer.method.model.state_dict()):
        raise DivergedError.at(history.steps)
    if context.rank == 0:
        trainer.method.export(job.folder / "model", TileLook(job.mpp, job.tile_px, job.colour))


def _start(
    job: PretrainJob, reader: ShardReader, threads: int, context: DistributedContext, device: torch.device
) -> tuple[Trainer, Loader, StepHistory]:
    settings, tiles, batch = job.settings, reader.tiles, batch_size(job.settings, reader.tiles)
    if context.world_size > batch:
        raise InputError(
            f"A batch of {batch} tiles cannot be shared among {context.world_size} workers. "
            "Lower workers, or raise pretrain.batch_size."
        )
    method = build_method(settings, job.tile_px, tiles, job.seed)
    checkpoint = load_latest(job.folder)
    if settings.init and not checkpoint:
        from wisemae_ray.pretraining.starting_weights import start_from  # Imports timm, which takes seconds.

        start_from(method, settings.init)
    trainer = Trainer(method, context.share(batch), context, device)
    loader, steps = Loader(reader, method, context.share(batch)), total_steps(settings, tiles)
    if len(set(context.all_gather(len(checkpoint["history"]) if checkpoint else 0))) > 1:
        raise InputError(f"The workers see different checkpoints in {job.folder}. Put `out` on storage that all share.")
    if settings.hours and checkpoint:
        steps = int(checkpoint["steps"])
    elif settings.hours:
        steps = min(steps, affordable_steps(settings.hours, trainer, loader, threads, context, device))
    method.steps, history = steps, StepHistory(steps, batch, method.logged_terms, device)
    if checkpoint:
        trainer.restore(checkpoint)
        history.restore(checkpoint)
    return trainer, loader, history


class _Monitor:
    """Validates, probes, logs and saves between steps. All workers hold the same state, so the first does it alone."""

    def __init__(
        self, job: PretrainJob, trainer: Trainer, history: StepHistory, device: torch.device, resources: ExitStack
    ) -> None:
        self._job = job
        self._trainer = trainer
        self._history = history
        self._logs = resources.enter_context(Logs(job.folder, history))
        self._checkpoints = resources.enter_context(CheckpointWriter(job.folder, len(history.rows)))
        self._saved_at = time.monotonic()
        reader = ShardReader(job.validation_shards)
        self._has_validation = reader.tiles > 0
        # So few tiles, so seldom, that all validations together cost about a hundredth of the training.
        count = min(max(history.steps * history.batch_size // 600, 8), 1024)
        self._validate_every = min(max(history.steps // 20, 50), 5000)
        self._random = seeded_rng(job.seed, Purpose.VALIDATION)
        self._sample = sample_tiles(
            reader if reader.tiles else ShardReader(job.shards), count, job.tile_px, self._random
        )
        self._probe = RunningProbe(job, trainer.method, history, self._logs, device)

    def after(self, step: int) -> None:
        last = step == self._history.steps
        if last or step == 1 or step % self._validate_every == 0:
            loss, picture = self._trainer.validate(self._sample, copy.deepcopy(self._random))
            if picture is not None:
                self._logs.show(step, picture)
            if loss is not None and self._has_validation:
                self._history.validation.append((step, loss))
        overdue = time.monotonic() - self._saved_at > _CHECKPOINT_EVERY_S
        if last or overdue or step % self._job.settings.checkpoint_every == 0:
            self._checkpoints.save(step, self._trainer.state() | self._history.state(), final=last)
            self._saved_at = time.monotonic()
        self._probe.after(step)
