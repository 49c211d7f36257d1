"""The fine-tuning loop. The epoch is chosen on validation, and the test rows are read once, at the end."""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from upath import UPath

from wisemae_ray.config.finetune import FinetuneSettings
from wisemae_ray.encoders.backbone import Backbone
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.finetuning.batches import AugmentedBatches, Batch, mix
from wisemae_ray.evaluation.finetuning.checkpoint import (
    TrainingState,
    copy_weights,
    restore_checkpoint,
    save_checkpoint,
)
from wisemae_ray.evaluation.finetuning.model import TileClassifier
from wisemae_ray.evaluation.finetuning.store import DecodedTiles
from wisemae_ray.evaluation.metrics import prediction_table
from wisemae_ray.precision import autocast
from wisemae_ray.pretraining.schedule import rate_share
from wisemae_ray.targets.target import Target

WARM_UP_SHARE = 0.05
LABEL_SMOOTHING = 0.1
CHECKPOINT_EVERY_S = 300.0
_MOST_LOADERS = 8  # Each holds two batches.
_MICRO_BATCH = {"cpu": 32, "cuda": 128}


@dataclass(frozen=True)
class Finetuned:
    predictions: pd.DataFrame  # Of the validation and test rows.
    history: pd.DataFrame  # epoch, loss, val_loss
    model: TileClassifier  # With the weights that were tested.


def finetune(
    backbone: Backbone,
    store: DecodedTiles,
    rows: pd.DataFrame,
    target: Target,
    settings: FinetuneSettings,
    checkpoint: UPath,
    *,
    seed: int,
    device: str,
    threads: int,
) -> Generator[float, None, Finetuned]:
    """Train `backbone`, in place, on one fold of a splits table. Yields the share of the steps that is done.

    A run that was killed goes on from `checkpoint`.
    """
    train, val = (
        dict(zip(part["slide_id"], target.encode(part).tolist(), strict=True))
        for part in (rows[rows["split"] == split] for split in ("train", "val"))
    )
    with torch.random.fork_rng(devices=[device] if device != "cpu" else []):
        torch.manual_seed(seed)
        run = _Run(TileClassifier(backbone, target.width), store, settings, torch.device(device))
        reached = yield from run.fit(AugmentedBatches(store, train, settings, seed), val, checkpoint, threads)
    run.model.load_state_dict(reached.best_weights)
    held_out = rows[rows["split"] != "train"]
    estimates = target.estimates(run.logits(held_out["slide_id"].tolist()).numpy())
    predictions = prediction_table("finetune", seed, held_out, target, estimates)
    return Finetuned(predictions, pd.DataFrame(reached.history), run.model)


class _Run:
    def __init__(
        self, model: TileClassifier, store: DecodedTiles, settings: FinetuneSettings, device: torch.device
    ) -> None:
        self.model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.store, self.settings, self.device = store, settings, device
        self.optimiser = model.optimiser(settings.layer_decay)
        self.micro_batch = settings.micro_batch or _MICRO_BATCH[device.type]

    def fit(
        self, batches: AugmentedBatches, val: dict[str, int], checkpoint: UPath, threads: int
    ) -> Generator[float, None, TrainingState]:
        reached = restore_checkpoint(checkpoint, self.model, self.optimiser)
        steps, start = self.settings.epochs * batches.per_epoch, len(reached.history) * batches.per_epoch
        peak_lr = self.settings.lr * batches.tiles_per_batch / 256
        # On a CPU the model keeps every core busy, and other processes would only take turns with it.
        workers = min(threads - 1, _MOST_LOADERS) if self.device.type == "cuda" else 0
        context = "fork" if workers else None  # Any other way would copy the whole store to each.
        loader = torch.utils.data.DataLoader(
            batches, None, sampler=range(start, steps), num_workers=workers, multiprocessing_context=context
        )
        saved_at, losses = time.monotonic(), []
        for step, batch in enumerate(loader, start):
            losses.append(self._step(batch, peak_lr * rate_share(step, steps, math.ceil(WARM_UP_SHARE * steps))))
            yield (step + 1) / steps
            if len(losses) < batches.per_epoch:
                continue
            self._end_epoch(reached, torch.stack(losses).mean().item(), val)
            losses.clear()
            if reached.epochs_since_best >= self.settings.patience:
                break
            if time.monotonic() - saved_at >= CHECKPOINT_EVERY_S:
                save_checkpoint(checkpoint, self.model, self.optimiser, reached)
                saved_at = time.monotonic()
        return reached

    def _step(self, batch: Batch, lr: float) -> Tensor:
        self.model.train()
        torch.manual_seed(batch.seed)
        tiles = batch.tiles.to(self.device)
        targets = F.one_hot(batch.labels.to(self.device), self.model.head.out_features).float()
        if self.settings.augment == "mae":
            tiles, targets = mix(tiles, targets, np.random.default_rng(batch.seed))
        bags, bag_size = tiles.shape[:2]
        parts = min(bags, math.ceil(bags * bag_size / self.micro_batch))
        total = torch.zeros((), device=self.device)
        for some_tiles, some_targets in zip(tiles.tensor_split(parts), targets.tensor_split(parts), strict=True):
            with autocast(self.device):
                logits = self.model(some_tiles.flatten(0, 1)).unflatten(0, (-1, bag_size)).mean(1)
            loss = F.cross_entropy(logits, some_targets, reduction="sum", label_smoothing=LABEL_SMOOTHING) / bags
            loss.backward()
            total += loss.detach()
        for group in self.optimiser.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.optimiser.step()
        self.optimiser.zero_grad()
        return total

    def _end_epoch(self, reached: TrainingState, loss: float, val: dict[str, int]) -> None:
        val_loss = F.cross_entropy(self.logits(list(val)), torch.tensor(list(val.values()))).item()
        epoch = len(reached.history) + 1
        if not math.isfinite(loss + val_loss):
            raise InputError(f"Fine-tuning diverged in epoch {epoch}. Lower finetune.lr from {self.settings.lr:g}.")
        reached.history.append({"epoch": epoch, "loss": loss, "val_loss": val_loss})
        if reached.epochs_since_best == 0:
            reached.best_weights = copy_weights(self.model)

    @torch.no_grad()
    def logits(self, names: Sequence[str]) -> Tensor:
        """Return (names, classes): the mean over all tiles of each."""
        self.model.eval()
        bags = [self.store.bags[name] for name in names]
        rows = np.concatenate(bags)
        with autocast(self.device):
            of_tiles = [
                self.model(torch.from_numpy(self.store.pixels[rows[start : start + self.micro_batch]]).to(self.device))
                for start in range(0, len(rows), self.micro_batch)
            ]
        return torch.stack([bag.mean(0) for bag in torch.cat(of_tiles).cpu().split([len(bag) for bag in bags])])
