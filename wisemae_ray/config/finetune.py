from dataclasses import dataclass
from typing import Literal

from wisemae_ray.config.checks import operational, require, require_between


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings:
    """How an encoder and a classifier are trained together. The defaults follow the recipe of MAE."""

    epochs: int = 100
    """The most passes over the training tiles."""
    patience: int = 20
    """Stop after this many epochs without a lower validation loss."""
    batch_size: int = 1024
    """The number of tiles in a training step."""
    lr: float = 5e-4
    """The peak learning rate for a batch of 256 tiles. It grows in proportion to the batch."""
    layer_decay: float = 0.65
    """Each layer's learning rate, as a share of that of the layer after it."""
    augment: Literal["mae", "flips"] = "mae"
    """`mae` uses random crops, RandAugment, erasing, mixup and CutMix. `flips` only flips and turns the tiles, which
    suits short runs."""
    seeds: int = 1
    """The number of trainings to average over."""
    tiles_per_slide: int = 128
    """The number of tiles that are sampled from each slide."""
    bag_size: int = 16
    """The number of a slide's tiles whose mean feature makes one training example."""
    micro_batch: int | None = operational(None)
    """The most tiles to hold in memory at once. By default it is 128 on a GPU and 32 on a CPU."""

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
