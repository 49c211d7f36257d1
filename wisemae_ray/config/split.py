import math
from dataclasses import dataclass
from typing import Literal

from wisemae_ray.config.checks import require, require_between


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """How patients are divided into training, validation and test sets."""

    by: Literal["patient", "site"] = "patient"
    """Whether to hold out patients or whole sites. A patient's slides always stay together."""
    ratios: tuple[float, float, float] = (7, 1, 2)
    """The shares of patients for training, validation and test. With `1:0:0`, a final model learns from everybody."""
    folds: int = 1
    """The number of cross-validation folds. With more than one, every patient is tested once, and any pretraining is
    repeated for each fold."""
    seed: int = 0
    """The random seed of the split."""
    file: str | list[str] | None = None
    """A table that holds your own split, or a list with one file for each fold. If it has no validation set, one is
    taken from the training set."""
    test_pattern: str | None = None
    """A regular expression. The slides whose paths match it are the test set."""
    on_overlap: Literal["error", "drop"] = "error"
    """What to do if your own split has a patient in two sets. `error` stops, and `drop` keeps only the patient's test
    slides, or else their validation slides."""

    def __post_init__(self) -> None:
        are_shares = (
            len(self.ratios) == 3 and all(0 <= share < math.inf for share in self.ratios) and self.ratios[0] > 0
        )
        require(are_shares, "split.ratios", self.ratios, "three shares, of which the first is above 0, such as 7:1:2")
        require_between("split.folds", self.folds, 1, 100)
        both = bool(self.file and self.test_pattern)
        require(not both, "split.test_pattern", self.test_pattern, "left out when split.file is given")
