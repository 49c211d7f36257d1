from dataclasses import dataclass
from typing import Literal

from wisemae_ray.config.checks import operational, require_between


@dataclass(frozen=True, kw_only=True)
class EmbedSettings:
    """Which tiles become a slide's bag of features, and how they are computed and stored."""

    bag: Literal["all", "selected"] = "all"
    """Whether a slide's bag holds all its tissue, or only the regions that `tiles` selects."""
    dtype: Literal["float32", "float16"] = "float32"
    """The number type of the stored features. `float16` halves the size of the files."""
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """The number type in which the encoder computes. `auto` uses 16 bits where that is faster, and `int8` makes a ViT
    faster still on a CPU."""
    batch_size: int | None = operational(None)
    """The number of tiles that the encoder takes at once. By default it is 256 on a GPU and 8 on a CPU, for tiles of
    224 px. Lower it if GPU memory runs out."""

    def __post_init__(self) -> None:
        require_between("embed.batch_size", self.batch_size, 1, 4096)
