"""A pretraining from its first step, or its last checkpoint, to its encoder folder. Every worker runs this."""

import time
from contextlib import ExitStack, closing

import cv2
import psutil
import torch

from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.allocator import keep_freed_memory
from wisemae_ray.pretraining.checkpoints import CheckpointWriter, all_finite, load_latest
from wisemae_ray.pretraining.history import History, Moment
from wisemae_ray.pretraining.job import DivergedError, PretrainJob, check_job
from wisemae_ray.pretraining.loader import Loader
from wisemae_ray.pretraining.logs import Logs, kept_warnings
from wisemae_ray.pretraining.objectives import build_objective
from wisemae_ray.pretraining.schedule import batch_size, learning_rate, total_steps
from wisemae_ray.pretraining.shard_reader import ShardReader
from wisemae_ray.pretraining.team import Team
from wisemae_ray.pretraining.timm_folder import save_encoder
from wisemae_ray.pretraining.trainer import Trainer
from wisemae_ray.pretraining.validation import Validation, validation_interval

_CHECKPOINT_EVERY_S = 600


def pretrain(job: PretrainJob, device: torch.device, threads: int) -> None:
    """Train with the other workers of the default process group, or alone if there is none."""
    torch.set_num_threads(threads if device.type == "cpu" else 1)
    if device.type == "cpu":
        keep_freed_memory()
    cv2.setNumThreads(0)  # The loader has its own threads.
    team, reader = Team.current(), ShardReader(job.shards)
    memory_bytes = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    check_job(job.settings, job.tile_px, reader.tiles, memory_bytes)
    with kept_warnings() as warnings:
        trainer, history = _start(job, reader.tiles, team, device)
    warnings = team.collect(warnings)
    remaining = range(len(history.rows), history.steps)
    loader = Loader(reader, job.settings, job.tile_px, job.seed, team.share(history.batch_size))
    with ExitStack() as resources:
        batches = resources.enter_context(closing(loader.batches(remaining, threads, device)))
        records = _Records(job, trainer, history, warnings, resources) if team.rank == 0 else None
        for done in remaining:
            asked = Moment(device)
            batch = next(batches)
            ready = Moment(device)
            lr = learning_rate(job.settings, done, history.steps)
            history.add(trainer.step(batch, lr), lr, asked, ready)
            if records:
                records.after(done + 1)
        history.finish()
    if not all_finite(trainer.objective.state_dict()):
        raise DivergedError.at(history.steps)
    if records:
        encoder = trainer.objective.autoencoder.encoder
        save_encoder(encoder, job.settings, job.tile_px, job.mpp, job.folder / "model")


def _start(job: PretrainJob, tiles: int, team: Team, device: torch.device) -> tuple[Trainer, History]:
    settings = job.settings
    history = History(total_steps(settings, tiles), batch_size(settings, tiles), device)
    if team.size > history.batch_size:
        raise InputError(
            f"A batch of {history.batch_size} tiles cannot be shared among {team.size} workers. "
            "Lower workers, or raise pretrain.batch_size."
        )
    objective = build_objective(settings, job.tile_px, tiles, job.seed)
    checkpoint = load_latest(job.folder)
    if settings.init and not checkpoint:
        from wisemae_ray.pretraining.starting_weights import start_from  # Imports timm, which takes seconds.

        start_from(objective, settings.init, job.seed)
    trainer = Trainer(objective, settings, history.batch_size, team, device)
    if checkpoint:
        trainer.restore(checkpoint)
        history.restore(checkpoint)
    if not team.agrees_on(len(history.rows), device):
        raise InputError(f"The workers see different checkpoints in {job.folder}. Put `out` on storage that all share.")
    return trainer, history


class _Records:
    """What the first worker does between steps. All workers hold the same state, so it needs none of the others."""

    def __init__(
        self, job: PretrainJob, trainer: Trainer, history: History, warnings: list[str], resources: ExitStack
    ) -> None:
        self._job = job
        self._trainer = trainer
        self._history = history
        self._logs = resources.enter_context(Logs(job.folder, history, warnings))
        self._checkpoints = resources.enter_context(CheckpointWriter(job.folder, len(history.rows)))
        self._saved_at = time.monotonic()
        sampled = ShardReader(job.validation_shards)
        self._has_validation = sampled.tiles > 0
        self._validation = Validation(
            sampled if self._has_validation else ShardReader(job.shards),
            trainer.objective.autoencoder.shape,
            history.steps * history.batch_size,
            job.seed,
        )

    def after(self, step: int) -> None:
        last = step == self._history.steps
        if last or step == 1 or step % validation_interval(self._history.steps) == 0:
            loss, picture = self._validation.run(self._trainer)
            self._logs.show(step, picture)
            if self._has_validation:
                self._history.validation.append((step, loss))
        overdue = time.monotonic() - self._saved_at > _CHECKPOINT_EVERY_S
        if last or overdue or step % self._job.settings.checkpoint_every == 0:
            self._checkpoints.save(step, self._trainer.state() | self._history.state(), final=last)
            self._saved_at = time.monotonic()
