import dataclasses
import math
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from wisemae_ray.config.checks import require, require_between

# Found by file name, so that a new model is one file and checking a name imports no torch.
MODEL_NAMES = tuple(
    found.name for found in pkgutil.iter_modules([str(Path(__file__).parents[1] / "classifiers/models")])
)
SEARCHABLE = {"lr": float, "weight_decay": float, "max_bag": int}
MAX_CANDIDATES = 1000
_RECIPES: dict[str, dict[str, Any]] = {
    "fast": {"epochs": 12},
    "paper": {
        "epochs": 200,
        "min_epochs": 50,
        "patience": 20,
        "lr": 2e-4,
        "weight_decay": 1e-5,
        "balance_classes": False,
    },
}


def levels_of(model: str) -> int:
    """Return the number of magnifications that a model reads, each half the one before."""
    return 3 if model == "hagmil" else 1


@dataclass(frozen=True, kw_only=True)
class MilSettings:
    """The slide models, which learn from bags of tile features (multiple-instance learning)."""

    models: list[str] = field(default_factory=lambda: ["wise"])
    """The models to train: any of wise, max, mean, abmil, clam_sb, clam_mb, transmil, dtfd, dsmil, hagmil, wikg."""
    unit: Literal["auto", "slide", "patient"] = "auto"
    """Whether a bag is one slide or all of a patient's slides. `auto` takes patients for survival, and otherwise
    slides."""
    recipe: Literal["fast", "paper"] = "fast"
    """`fast` trains on batches of sampled tiles. `paper` takes one whole bag in each step, as CLAM does."""
    seeds: int = 3
    """The number of times that each model is trained, each time with another seed."""
    epochs: int | None = None
    """The number of passes over the training slides. By default it is 12 with `fast`, and at most 200 with `paper`."""
    min_epochs: int | None = None
    """The number of epochs before training may stop early, which is 50 with `paper`. The best epoch is kept even if it
    came sooner."""
    patience: int | None = None
    """Stop after this many epochs without a lower validation loss. By default it is 20 with `paper`, and `fast` does
    not stop early."""
    lr: float | None = None
    """The learning rate. By default each model has its own with `fast`, and it is 2e-4 with `paper`. `hagmil` takes a
    twentieth of it."""
    weight_decay: float | None = None
    """The weight decay. By default it is 0.1 or 1 with `fast` (AdamW), and 1e-5 with `paper` (Adam)."""
    max_bag: int | None = None
    """The most tiles of a bag in a training step, drawn anew each time. Predictions always use all tiles."""
    balance_classes: bool | None = None
    """Weight the loss so that every class counts the same. By default `fast` does, and `paper` does not."""
    site_robust: bool | Literal["auto"] = "auto"
    """Discount what differs between hospitals. With `auto`, the `fast` recipe does so where that helps on held-out
    sites."""
    subtyping: bool | None = None
    """Tell CLAM's instance loss that every class is a kind of tumour. By default this is assumed from three classes
    on."""
    search: dict[str, list[float]] = field(default_factory=dict)
    """Values of `lr`, `weight_decay` or `max_bag` to choose between on validation, as in `{lr: [1e-4, 1e-3]}`."""

    def __post_init__(self) -> None:
        require(len(self.models) > 0, "mil.models", self.models, "one model or more")
        require(len(set(self.models)) == len(self.models), "mil.models", self.models, "free of repeats")
        for name in self.models:
            require(name in MODEL_NAMES, "a name in mil.models", name, f"one of {', '.join(MODEL_NAMES)}")
        require_between("mil.seeds", self.seeds, 1, 100)
        require_between("mil.epochs", self.epochs, 1, 100_000)
        require_between("mil.min_epochs", self.min_epochs, 0)
        require_between("mil.patience", self.patience, 1)
        require(self.lr is None or 0 < self.lr <= 1, "mil.lr", self.lr, "above 0 and at most 1")
        require_between("mil.weight_decay", self.weight_decay, 0, 1)
        require_between("mil.max_bag", self.max_bag, 1)
        self._check_search()

    @property
    def levels(self) -> int:
        """The number of magnifications that these models need features at."""
        return max(map(levels_of, self.models))

    @property
    def trainings(self) -> int:
        """For one fold, less the later rounds of a search."""
        return len(self.models) * (self.seeds + (self._candidates if self.search else 0))

    @property
    def _candidates(self) -> int:
        return math.prod(len(values) for values in self.search.values())

    def filled(self) -> "MilSettings":
        """Give what is unset the recipe's value. What stays unset is off, or follows the model or the target."""
        unset = {name: value for name, value in _RECIPES[self.recipe].items() if getattr(self, name) is None}
        if (self.recipe, self.site_robust) == ("paper", "auto"):
            unset["site_robust"] = False
        return dataclasses.replace(self, **unset)

    def with_choice(self, choice: dict[str, float]) -> "MilSettings":
        """Return the settings of one candidate of the search."""
        typed = {name: SEARCHABLE[name](value) for name, value in choice.items()}
        return dataclasses.replace(self, search={}, **typed)

    def _check_search(self) -> None:
        candidates = self._candidates
        require(candidates <= MAX_CANDIDATES, "the size of mil.search", candidates, f"at most {MAX_CANDIDATES}")
        for name, values in self.search.items():
            require(name in SEARCHABLE, "a name in mil.search", name, f"one of {', '.join(SEARCHABLE)}")
            require(len(values) > 0, f"mil.search.{name}", values, "one value or more")
            for value in values:
                fits = math.isfinite(value) and SEARCHABLE[name](value) == value
                require(fits, f"a value of mil.search.{name}", value, f"valid as mil.{name}")
                self.with_choice({name: value})
