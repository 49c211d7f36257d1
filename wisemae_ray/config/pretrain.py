import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wisemae_ray.config.checks import operational, require, require_between

# Found by file name, so that a new objective is one file.
OBJECTIVES = tuple(
    found.name for found in pkgutil.iter_modules([str(Path(__file__).parents[1] / "pretraining/objectives")])
)
# Each of these counts only under an objective that lists it in its `own_settings`.
OBJECTIVE_SETTINGS = (
    *("decoder_depth", "decoder_width", "mask_ratio", "norm_pix", "min_crop"),
    *("contrastive_weight", "temperature", "contrastive_group"),
    *("view_size", "adapt_lr", "layer_decay", "lora_rank"),
)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings:
    """The encoder that is pretrained on your tiles, its objective and its schedule."""

    model: Literal["tiny", "small", "base", "large"] = "base"
    """The size of the vision transformer (ViT)."""
    depth: int | None = None
    """The number of blocks in the encoder, if it should differ from that of `pretrain.model`."""
    width: int | None = None
    """The encoder's width, if it should differ from that of `pretrain.model`. It is a multiple of 32."""
    decoder_depth: int = 4
    """The number of blocks in the decoder."""
    decoder_width: int | None = None
    """The decoder's width, if it should differ from that of `pretrain.model`. It is a multiple of 32."""
    init: str | None = operational(None)  # The key holds the digest of its weights, not its path.
    """Weights to start from, named as for `encoder`. With `--config adapt` any ViT will do, and it decides the size and
    the scale. A masked autoencoder needs a plain ViT of its own size, or an earlier OUT/encoders/KEY."""
    lora_rank: int | None = None
    """Adapt by low-rank updates (LoRA) of this rank, which take far less memory. 0 trains all weights. By default it is
    16 for encoders that are larger than ViT-L, and 0 for the others."""
    adapt_lr: float = 1e-4
    """In adapting, the peak learning rate of the encoder's last block. `pretrain.lr` is then only the new head's."""
    layer_decay: float = 1.0
    """In adapting, each block's learning rate as a share of the next one's."""

    objective: Literal[OBJECTIVES] = "mae"  # type: ignore[valid-type]
    """`mae` is reconstruction alone, `contrastive` adds InfoNCE, and `gcmae` adds GCMAE's memory bank. `invariance`
    is InfoNCE alone, between two small views of a tile."""
    mask_ratio: float = 0.75
    """The share of a tile's patches that are hidden from the encoder."""
    norm_pix: bool = False
    """Standardise each patch that is to be reconstructed by its own mean and spread."""
    contrastive_weight: float = 0.1
    """Weight of the InfoNCE or memory-bank term beside the reconstruction error."""
    temperature: float | None = None
    """Temperature of that term: 0.07 for `gcmae` and 0.2 for the others unless given."""
    contrastive_group: int = 128
    """Tiles of a batch that serve as each other's negatives in `contrastive` and `invariance`."""
    min_crop: float = 0.2
    """The smallest share of a tile's area that a random crop covers."""
    stain_jitter: float = 0.0
    """Strength of the random change to haematoxylin, eosin and DAB; 0.05 is light and 0.2 strong."""
    colour_jitter: float = 0.0
    """Strength of the random mixing of red, green and blue. This share of the views also turns grey."""
    view_size: float = 0.3
    """The side of a view in `invariance`, as a share of the tile's. It is rounded to whole patches."""

    epochs: int = 300
    """The number of passes over the tiles."""
    max_steps: int | None = None
    """The most training steps. The schedule shrinks to fit them."""
    hours: float | None = None
    """Train for this long, in place of `epochs` and `max_steps`: GPU hours, summed over the GPUs, or on CPUs hours by
    the clock. The whole schedule is fitted to the measured speed."""
    batch_size: int = 1024
    """The number of tiles in a step, counted over all workers."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of weight matrices, which speeds up training from a random start."""
    lr: float = 1e-4
    """The peak learning rate."""
    weight_decay: float = 0.05
    """The weight decay. It does not apply to biases and norms."""
    warmup: float = 40 / 300
    """The share of the steps during which the learning rate rises to its peak."""

    micro_batch: int | None = operational(None)
    """The most tiles that a worker holds in memory at once. By default it takes what fits. The batch stays the same,
    since gradients are accumulated."""
    precision: Literal["auto", "float32"] = operational("auto")
    """`auto` computes in bfloat16 where the hardware is faster with it."""
    fused: bool = operational(True)
    """Use fused Triton kernels and CUDA graphs on GPUs with bfloat16. They need a C compiler."""
    checkpoint_every: int = operational(1000)
    """The number of steps between checkpoints. One is also written at least every ten minutes."""
    probe: bool = operational(True)
    """With labels, score the encoder on the validation patients while it trains. This never changes the encoder."""
    slides: str | list[str] | None = operational(None)
    """The slides of another cohort, to pretrain on in place of the study's own."""
    keep: bool = operational(False)
    """Keep the encoders that these settings made earlier, although the slides have changed or the tiles are deleted."""
    again: bool = operational(False)
    """Pretrain anew although only the list of slides has changed."""

    def __post_init__(self) -> None:
        require(self.objective in OBJECTIVES, "pretrain.objective", self.objective, f"one of {', '.join(OBJECTIVES)}")
        for name in ("epochs", "max_steps", "micro_batch", "checkpoint_every"):
            require_between(f"pretrain.{name}", getattr(self, name), 1)
        for name in ("depth", "decoder_depth"):
            require_between(f"pretrain.{name}", getattr(self, name), 1, 64)
        for name in ("width", "decoder_width"):
            width = getattr(self, name)
            require_between(f"pretrain.{name}", width, 32, 4096)
            require(width is None or width % 32 == 0, f"pretrain.{name}", width, "a multiple of 32")
        for name in ("lr", "adapt_lr", "temperature"):
            require_between(f"pretrain.{name}", getattr(self, name), 1e-9)
        for name in ("contrastive_weight", "weight_decay"):
            require_between(f"pretrain.{name}", getattr(self, name), 0)
        require_between("pretrain.hours", self.hours, 1e-6, 1e6)
        require_between("pretrain.batch_size", self.batch_size, 1, 65536)
        require_between("pretrain.contrastive_group", self.contrastive_group, 2)
        require_between("pretrain.min_crop", self.min_crop, 0.01, 1)
        require_between("pretrain.stain_jitter", self.stain_jitter, 0, 0.5)
        require_between("pretrain.colour_jitter", self.colour_jitter, 0, 0.8)
        require_between("pretrain.view_size", self.view_size, 0.05, 1)
        require_between("pretrain.layer_decay", self.layer_decay, 0.1, 1)
        require_between("pretrain.lora_rank", self.lora_rank, 0, 256)
        require_between("pretrain.warmup", self.warmup, 0, 1)
        require(0 < self.mask_ratio < 1, "pretrain.mask_ratio", self.mask_ratio, "above 0 and below 1")
