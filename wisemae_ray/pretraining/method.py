# ruff: noqa: B027
"""`Method`: all that differs between objectives. The loop, the loader and the planning see no more than this.

Planning imports an objective's file, so that file imports torch only inside the functions that train.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wisemae_ray.config.pretrain import OBJECTIVE_SETTINGS, PretrainSettings
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.randomness import Purpose, seeded_rng
from wisemae_ray.pretraining.schedule import MOST_STEPS

if TYPE_CHECKING:
    import torch
    from upath import UPath

    from wisemae_ray.encoders.tile_look import TileLook
    from wisemae_ray.pretraining.distributed import DistributedContext
    from wisemae_ray.pretraining.loader import ViewBatch


class ViewGroup(NamedTuple):
    """Augmented copies of each tile, all of one size."""

    copies: int
    px: int
    min_crop: float  # With `max_crop`, the shares of the tile's area between which a crop lies.
    stain_jitter: float
    colour_jitter: float = 0.0
    max_crop: float = 1.0


class TrainingCost(NamedTuple):
    flops_per_tile: int  # Forward and backward, over all views.
    state_bytes: int  # Weights, gradients and the optimiser's moments.
    bytes_per_tile: int  # What one more tile in a micro-batch takes.


class Method(ABC):
    """A step calls `before_step`, `loss` on each micro-batch, the optimiser, and then `after_step`."""

    own_settings: tuple[str, ...] = ()  # Those of OBJECTIVE_SETTINGS that it reads. The rest stay at their defaults.
    default_temperature: float = 1.0
    logged_terms: tuple[str, ...] = ()  # Columns of history.csv beside the loss.
    inherited: tuple[str, ...] = ()  # Parts of `model`, besides the encoder, to take from the run in `pretrain.init`.
    adopts_start = False  # Whether `pretrain.init` decides the encoder's size and scale, and not only its weights.
    tiles_together: int = 1  # A micro-batch holds a multiple of this, if it can.
    # `build_method` sets these two. The model is an nn.Module: all that is trained, or kept in checkpoints.
    model: Any
    seed: int
    steps: int = MOST_STEPS  # The loop sets the run's own, after any trial steps.

    def __init__(self, settings: PretrainSettings, tile_px: int, tiles: int) -> None:
        self.settings = self.effective(settings)
        self.temperature = self.settings.temperature or self.default_temperature
        self.tile_px = tile_px
        self.tiles = tiles

    @classmethod
    def effective(cls, settings: PretrainSettings) -> PretrainSettings:
        idle = set(OBJECTIVE_SETTINGS) - set(cls.own_settings)
        if settings.temperature == cls.default_temperature:
            idle.add("temperature")
        if cls.adopts_start:
            idle |= {"model", "depth", "width"} if settings.init else {"adapt_lr"}
        return replace(settings, **{name: getattr(PretrainSettings, name) for name in idle})

    @abstractmethod
    def views(self) -> Sequence[ViewGroup]: ...

    @abstractmethod
    def cost(self, value_bytes: int) -> TrainingCost: ...

    @abstractmethod
    def build(self, generator: torch.Generator) -> None:
        """Add networks and buffers to `model`. The optimiser passes over parameters that require no gradient."""

    @abstractmethod
    def loss(self, part: ViewBatch) -> torch.Tensor:
        """Return the loss, then `logged_terms`. Each is a sum over tiles, the same however the batch is divided."""

    @abstractmethod
    def export(self, folder: UPath, tiles: TileLook) -> None:
        """Write the encoder as a timm folder."""

    def check(self, spare_bytes: float) -> None:
        """Raise InputError if this cannot be trained. `spare_bytes` is the memory that `cost` leaves a worker."""

    def draw_masks(self, random: np.random.Generator, tiles: int, kept: slice) -> np.ndarray:
        """Draw for a whole batch, and return the rows of the `kept` tiles. They arrive as `ViewBatch.masks`."""
        return np.empty((tiles, 0))[kept]

    def load_encoder(self, spec: str) -> None:
        """Take the encoder's weights from `pretrain.init`, or raise InputError."""
        raise InputError(f"pretrain.objective {self.settings.objective} starts from no weights. Unset pretrain.init.")

    def rate_shares(self) -> dict[str, float]:
        """Return the share of the learning rate of each parameter of `model` that does not get all of it."""
        return {}

    def prepare(self, starts: range, context: DistributedContext) -> None:
        """Learn where in every batch this worker's micro-batches start."""

    def fuse(self, micro_batch: int, dtype: torch.dtype) -> None:
        """Put fused GPU kernels in place. If that raises, the model must be as it was."""

    def before_step(self, parts: Sequence[ViewBatch], context: DistributedContext) -> None:
        """See all of this worker's micro-batches, without gradients."""

    def after_step(self, batch: ViewBatch, context: DistributedContext) -> None:
        """Update what the optimiser does not, alike on every worker."""

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map uint8 (tiles, px, px, 3) on the model's device to (tiles, width), as the exported encoder would.

        The caller turns gradients off. Change no state here: the probe calls this between steps, on one worker.
        """
        raise NotImplementedError(f"pretrain.objective {self.settings.objective} gives no features while it trains")

    def validate(
        self, pixels: torch.Tensor, random: np.random.Generator, micro_batch: int
    ) -> tuple[float | None, np.ndarray | None]:
        """Return a loss on uint8 tiles, and an RGB picture. The tiles and the draws are the same at each call."""
        return None, None


def method_class(settings: PretrainSettings) -> type[Method]:
    name = f"wisemae_ray.pretraining.objectives.{settings.objective}"
    classes = (found for found in vars(importlib.import_module(name)).values() if isinstance(found, type))
    return next(found for found in classes if issubclass(found, Method) and found.__module__ == name)


def build_method(settings: PretrainSettings, tile_px: int, tiles: int, seed: int) -> Method:
    """Return the method with its model on the CPU, whose weights are the same on every worker."""
    import torch

    method = method_class(settings)(settings, tile_px, tiles)
    method.model, method.seed = torch.nn.Module(), seed
    method.build(torch.Generator().manual_seed(int(seeded_rng(seed, Purpose.WEIGHTS).integers(2**63))))
    return method
