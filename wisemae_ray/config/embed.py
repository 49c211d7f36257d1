from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class EmbedSettings:
    """Which tiles become a slide's bag of features."""

    bag: Literal["all", "selected"] = "all"
    """All tissue, or only the selected regions."""
    dtype: Literal["float32", "float16"] = "float32"
    """Type of the stored features."""
