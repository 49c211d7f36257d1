from dataclasses import dataclass, field
from typing import Any, Literal

from wisemae_ray.config.checks import require, require_between


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """What `sweep` varies. Every named variant is run with every combination of the grid's values."""

    grid: dict[str, list[Any]] = field(default_factory=dict)
    """The values to try for each setting, as in `{tiles.wavelet: [haar, db4]}`."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Named sets of settings to compare, as in `{resnet: {encoder: resnet50.a1_in1k}, ours: {}}`."""
    score_by: list[Literal["mil", "probe", "finetune"]] = field(default_factory=lambda: ["mil"])
    """How each variant is evaluated: by any of `mil`, `probe` and `finetune`."""
    max_concurrent: int | None = None
    """The most pretrainings to run at once. By default, there is one for each GPU."""

    def __post_init__(self) -> None:
        require(bool(self.score_by), "sweep.score_by", self.score_by, "one or more of mil, probe and finetune")
        require_between("sweep.max_concurrent", self.max_concurrent, 1)
        for setting, values in self.grid.items():
            require(bool(values), f"sweep.grid's {setting}", values, "a list of one or more values")
