from dataclasses import dataclass
from typing import Literal

from wisemae_ray.config.checks import operational, require_between


@dataclass(frozen=True, kw_only=True)
class PretrainSettings:
    """The masked autoencoder and its schedule."""

    model: Literal["tiny", "small", "base", "large"] = "base"
    """Size of the ViT."""
    objective: Literal["mae", "contrastive", "gcmae"] = "mae"
    """Reconstruction alone, with InfoNCE, or with GCMAE's memory bank."""
    mask_ratio: float = 0.75
    """Share of patches that are hidden."""
    epochs: int = 300
    """Passes over the tiles."""
    max_steps: int | None = None
    """Most optimiser steps; the schedule shrinks to fit."""
    batch_size: int = 1024
    """Tiles in a step, over all workers."""
    lr: float = 1e-4
    """Peak learning rate."""
    checkpoint_every: int = operational(1000)
    """Steps between checkpoints."""
    slides: str | list[str] | None = operational(None)
    """Another cohort to pretrain on, for transfer."""
    again: bool = operational(False)
    """Pretrain anew although only the list of slides has changed."""

    def __post_init__(self) -> None:
        require_between("pretrain.epochs", self.epochs, 1)
