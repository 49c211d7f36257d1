from dataclasses import dataclass, field
from typing import ClassVar

from wisemae_ray.config.checks import require

MAX_TARGETS = 1000


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    """One thing to predict: a column of labels, or the columns of a survival outcome."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "coerce_numbers_to_str": True}

    label_column: str | list[str] | None = None
    label_kind: str = "auto"
    time_column: str | list[str] | None = None
    event_column: str | None = None
    censored_column: str | None = None
    order: list[str] = field(default_factory=list)
    map: dict[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        flags = [name for name in (self.event_column, self.censored_column) if name]
        if self.time_column:
            require(len(flags) == 1, "time_column", self.time_column, "given with event_column or else censored_column")
            require(not self.label_column, "label_column", self.label_column, "left out of a survival target")
            is_few = isinstance(self.time_column, str) or len(self.time_column) <= 2
            require(is_few, "time_column", self.time_column, "one column, or those of events and of follow-up")
        else:
            require(not flags, "time_column", None, "given with event_column or censored_column")


@dataclass(frozen=True, kw_only=True)
class ExternalSettings:
    """An external cohort, such as another hospital's, which is tested and never trained on."""

    slides: str | list[str] | None = None
    """The external cohort's slides. Their scores appear in the same result, as the split `external`."""
    features: str | None = None
    """The external cohort's feature files, if the study starts from `features`."""
    labels: str | list[str] | None = None
    """The external cohort's table, with the same column names as the study's. By default, `labels` serves both."""

    def __post_init__(self) -> None:
        require(not (self.slides and self.features), "external.slides", self.slides, "left out with external.features")
        require(bool(self or not self.labels), "external.labels", self.labels, "given with its slides or features")

    def __bool__(self) -> bool:
        return bool(self.slides or self.features)
