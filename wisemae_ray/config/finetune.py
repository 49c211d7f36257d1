from dataclasses import dataclass
from typing import Literal

from wisemae_ray.config.checks import operational, require, require_between


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings:
    """Training an encoder and a head together. The defaults are MAE's recipe."""

    epochs: int = 100
    """Most passes over the training tiles."""
    patience: int = 20
    """Stop after this many epochs without a lower validation loss."""
    batch_size: int = 1024
    """Tiles in a step."""
    lr: float = 5e-4
    """Peak learning rate for a batch of 256 tiles. It grows in proportion to the batch."""
    layer_decay: float = 0.65
    """Each layer's learning rate as a share of the next one's."""
    augment: Literal["mae", "flips"] = "mae"
    """Crops, RandAugment, erasing, mixup and CutMix; or only flips and turns, which suits short runs."""
    seeds: int = 1
    """Runs to average over."""
    tiles_per_slide: int = 128
    """Tiles sampled from each slide."""
    bag_size: int = 16
    """Tiles of one slide whose mean feature is a training example."""
    micro_batch: int | None = operational(None)
    """Tiles in memory at once. By default 128 on a GPU and 32 on a CPU."""

    def __post_init__(self) -> None:
        require_between("finetune.epochs", self.epochs, 1, 100_000)
        require_between("finetune.patience", self.patience, 1)
        require_between("finetune.batch_size", self.batch_size, 2, 65_536)
        require(0 < self.lr <= 1, "finetune.lr", self.lr, "above 0 and at most 1")
        require(0 < self.layer_decay <= 1, "finetune.layer_decay", self.layer_decay, "above 0 and at most 1")
        require_between("finetune.seeds", self.seeds, 1, 100)
        require_between("finetune.tiles_per_slide", self.tiles_per_slide, 1, 8192)
        require_between("finetune.bag_size", self.bag_size, 1, 1024)
        require_between("finetune.micro_batch", self.micro_batch, 2)
