"""The cohort as the rest of the program sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd
from upath import UPath

from wisemae_ray.config.targets import TargetSettings
from wisemae_ray.console import some

SPLITS = ("train", "val", "test")  # From the least held out to the most.
EXTERNAL = "external"  # The split of another cohort.
HELD_OUT = ("test", EXTERNAL)  # Nothing is learnt from these, or chosen on them.


@dataclass(frozen=True, kw_only=True)
class Labels:
    """What the tables say of one target."""

    by_slide: dict[str, str]
    settings: TargetSettings
    source: str  # As messages name it.
    values: Sequence[str] = ()  # Before the target's map.
    unmapped: Sequence[str] = ()  # What that map names, and no slide has.


@dataclass(frozen=True, kw_only=True)
class Cohort:
    slides: pd.DataFrame
    """A row for each slide, sorted by slide_id: slide_id, path, patient, site, label and split.

    `label` joins those of all targets, and `split` is the user's own. Missing text is None.
    """
    labels: dict[str, Labels] = field(default_factory=dict)
    """By the target's name."""
    variables: dict[str, dict[str, str]] = field(default_factory=dict)
    """The covariates and subgroups, by column and then by slide ID."""
    unmet: dict[tuple[str, str], str] = field(default_factory=dict)
    """By role and entry, the column settings that none of these tables obeys. An external cohort's may."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the inputs were read."""
    columns: list[str] = field(default_factory=list)
    """A line for each table, on which of its columns was taken for what."""
    unidentified: frozenset[str] = frozenset()
    """The slides whose patient is unknown, though the tables name patients. Each could be anybody's."""
    unit: Literal["slide", "tile"] = "slide"
    patients: dict[str, str] = field(default_factory=dict)
    """The patient of each slide of `pretrain.slides`, spelled as in `slides`."""
    mpps: dict[str, float] = field(default_factory=dict)
    """The tables' mpp by slide ID, also for `pretrain.slides`."""

    @property
    def paths(self) -> dict[str, UPath]:
        return dict(zip(self.slides["slide_id"], self.slides["path"], strict=True))

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.slides["label"].dropna()))


def text_table(columns: dict[str, Sequence[object]]) -> pd.DataFrame:
    """Build a table in which a missing value stays None."""
    return pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})


def counted(what: str, names: Sequence[str]) -> list[str]:
    """Return a note that counts and names things, or no note if there are none."""
    most = 2 if sum(map(len, names[:5])) > 200 else 5  # Five of TCGA's names would fill four lines.
    return [f"{what} ({len(names):,}): {some(names, most)}."] if names else []


def most_held_out(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """With folds, a case is tested in one and trained on in others. Keep the rows of its most held-out split."""
    place = rows["split"].map({split: at for at, split in enumerate([*SPLITS, EXTERNAL])})
    return rows[place == place.groupby([rows[key] for key in keys]).transform("max")]
