from dataclasses import dataclass
from typing import Literal

from wisemae_ray.config.checks import require_between


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """How patients are divided into train, validation and test."""

    by: Literal["patient", "site"] = "patient"
    """What is kept together."""
    ratios: tuple[float, float, float] = (7, 1, 2)
    """Shares of train, validation and test."""
    folds: int = 1
    """With more than one, every patient is tested once, and each fold has its own encoder."""
    seed: int = 0
    """Seed of the split."""
    file: str | None = None
    """Your own split. Validation is carved from train if it has none."""
    test_pattern: str | None = None
    """Regular expression: slides whose path matches are the test set."""
    on_overlap: Literal["error", "drop"] = "error"
    """For a patient in two of your splits: stop, or keep only the most held-out slides."""

    def __post_init__(self) -> None:
        require_between("split.folds", self.folds, 1, 100)
