"""What a pretraining is given, and what can be known of it before torch is loaded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from upath import UPath

from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.config.tiles import TileColour
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.method import method_class
from wisemae_ray.pretraining.schedule import MOST_STEPS, batch_size, total_steps
from wisemae_ray.targets.display import Metric

PROBE_TABLE, PROBE_SUMMARY = "probe.csv", "probe.json"
ENCODER, COLOUR = "encoder", "colour"  # The models of that table.


class DivergedError(RuntimeError):
    """The loss is no longer a number. Every worker raises this at the same step."""

    @classmethod
    def at(cls, step: int) -> Self:
        return cls(
            f"Pretraining diverged: the loss or the weights are not finite at step {step:,}. "
            "Lower pretrain.lr, and in adapting also pretrain.adapt_lr, or raise pretrain.warmup."
        )


@dataclass(frozen=True, kw_only=True)
class ProbeSample:
    """Labelled tiles by which to judge the encoder. The loop sees no label."""

    key: str  # Scores can be compared while this stays the same.
    about: str  # A sentence for the report.
    pixels: np.ndarray  # (tiles, px, px, 3) uint8
    colours: np.ndarray  # (tiles, bins)
    metrics: Sequence[Metric]  # The first one judges.
    score: Callable[[np.ndarray], pd.DataFrame]  # From a vector for each tile, to metric, value, low and high.


@dataclass(frozen=True)
class PretrainJob:
    settings: PretrainSettings
    seed: int
    shards: tuple[UPath, ...]  # Of the train and the validation patients. Their order decides the batches.
    validation_shards: tuple[UPath, ...]  # Those of `shards` on which the validation loss is logged.
    folder: UPath
    tile_px: int
    mpp: float | None
    colour: TileColour = "stored"
    probe: Callable[[int], ProbeSample] | None = None  # Draws about so many tiles.


def effective_settings(settings: PretrainSettings) -> PretrainSettings:
    """Reset to their defaults the settings that change nothing under this objective, so that equal work has one key."""
    if settings.hours:
        settings = replace(settings, epochs=PretrainSettings.epochs, max_steps=None)
    return method_class(settings).effective(settings)


def adapts(settings: PretrainSettings) -> bool:
    """Whether the encoder is that of `pretrain.init`, with its size and scale."""
    return bool(settings.init) and method_class(settings).adopts_start


def is_finished(folder: UPath) -> bool:
    """The model's config.json is the last file that a pretraining writes."""
    return (folder / "model" / "config.json").exists()


def training_flops(settings: PretrainSettings, tile_px: int, tiles: int) -> float:
    tiles_seen = total_steps(settings, tiles) * batch_size(settings, tiles)
    return float(tiles_seen * method_class(settings)(settings, tile_px, tiles).cost(4).flops_per_tile)


def check_job(settings: PretrainSettings, tile_px: int, tiles: int, memory_bytes: float | None) -> None:
    """Refuse a pretraining that cannot work. `memory_bytes` is what one worker's device has, if known."""
    if tiles < 1:
        raise InputError("There are no tiles to pretrain on. See the reasons in the tiles' manifest.csv.")
    if (steps := total_steps(settings, tiles)) > MOST_STEPS:
        raise InputError(
            f"Pretraining would take {steps:,} steps, and the limit is {MOST_STEPS:,}. "
            "Lower pretrain.epochs or pretrain.max_steps, or raise pretrain.batch_size."
        )
    method = method_class(settings)(settings, tile_px, tiles)
    cost, memory_bytes = method.cost(4), memory_bytes or math.inf
    if (least := cost.state_bytes + cost.bytes_per_tile) > memory_bytes:
        smaller = "pretrain.init, or pretrain.lora_rank 16" if adapts(settings) else "pretrain.model"
        raise InputError(
            f"Training this model takes at least {least / 1e9:.1f} GB, and a worker has {memory_bytes / 1e9:.1f} GB. "
            f"Choose a smaller {smaller}, or fewer workers on a machine."
        )
    method.check(memory_bytes - least)
