"""A tray is the slides of one result, with what that result says of them. The page shows one tray at a time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.discovery import FEATURE_SUFFIXES
from wisemae_ray.cohort.records import most_held_out
from wisemae_ray.console import log
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.stored import StoredScores, fields_of
from wisemae_ray.quality.table import workspace_quality
from wisemae_ray.reporting.records import read_cohort
from wisemae_ray.reporting.slide_sets import SlideSet
from wisemae_ray.viewer.calls import scored_calls, shown_labels, worded
from wisemae_ray.viewer.specimens import Specimen, without_areas
from wisemae_ray.workspace.files import as_path, read_json, read_table
from wisemae_ray.workspace.inventory import Entry, Inventory

COLUMNS = ["patient", "site", "split", "label", "group", "flags"]
_TITLES = {"mil": "Classifiers", "probes": "Linear probe", "finetunes": "Fine-tuning"}


@dataclass(frozen=True, kw_only=True)
class Given:
    """Files that the command line names, by slide ID. Those of slides that the workspace lacks are never used."""

    slides: Mapping[str, UPath] = field(default_factory=dict)
    features: Mapping[str, UPath] = field(default_factory=dict)
    default_mpp: float | None = None


@dataclass(frozen=True, eq=False)
class Tray:
    """All slides, with no model."""

    inventory: Inventory
    given: Given

    @property
    def title(self) -> str:
        return "Slides, with no model"

    @cached_property
    def calls(self) -> dict[str, pd.DataFrame]:
        return {}

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The COLUMNS by slide ID. The page knows a slide by its place here, so no request names a file."""
        rows = pd.DataFrame(columns=COLUMNS, dtype=object)
        for table in self._tables():
            rows = rows.combine_first(table[~table.index.duplicated()].reindex(columns=COLUMNS).astype(object))
        return rows[COLUMNS].sort_index()

    @cached_property
    def sets(self) -> list[SlideSet]:
        folders = [*self._feature_folders(), *self._first("tiles"), *self._first("qc")]
        return [SlideSet.of(folder) for folder in dict.fromkeys(folders) if (folder / "manifest.csv").exists()]

    @cached_property
    def bags(self) -> dict[str, UPath]:
        """The slides' feature files. They are all of one encoder, so that they can be compared."""
        if self.given.features:
            return {name: path for name, path in self.given.features.items() if name in self.rows.index}
        if not self.sets or self.sets[0].folder.parent.name != "features":
            return {}
        folder, slides = self.sets[0].folder, self._own(self.sets[0])
        return {
            name: folder / f"{name}.h5" for name in slides.index[slides["status"] == "ok"].intersection(self.rows.index)
        }

    def specimen(self, slide_id: str) -> Specimen:
        owned = [(slide_set, self._own(slide_set)) for slide_set in self.sets]
        read = [
            (slide_set, without_areas(own.at[slide_id, "fingerprint"]))
            for slide_set, own in owned
            if slide_id in own.index and own.at[slide_id, "status"] != "failed"
        ]
        has_failed = not read and any(slide_id in own.index for _, own in owned)  # It may have crashed its reader.
        return Specimen(
            slide_id=slide_id,
            sets=[slide_set for slide_set, fingerprint in read if fingerprint == read[0][1]],
            bag=self.bags.get(slide_id),
            given_path=None if has_failed else self.given.slides.get(slide_id),
            default_mpp=self.given.default_mpp,
        )

    def _own(self, slide_set: SlideSet) -> pd.DataFrame:
        return slide_set.slides

    def _first(self, kind: str) -> list[UPath]:
        entries = self.inventory.of(kind)
        return [entry.folder for entry in entries if entry.is_finished and not entry.key.startswith("predict-")][:1]

    def _feature_folders(self) -> list[UPath]:
        """Features that are given may be a result of `embed`, which knows the slides."""
        folders = [path.parent for path in list(self.given.features.values())[:1]]
        return [folder for folder in folders if (folder / "settings.json").exists()] or self._first("features")

    def _tables(self) -> list[pd.DataFrame]:
        """Return what is known of the slides. Where two tables differ, the earlier holds."""
        cohort = read_cohort(self.inventory)
        tables = [] if cohort is None else [cohort.set_index("slide_id").rename(columns={"stratum": "group"})]
        tables += [_failures(slide_set.slides) for slide_set in self.sets]
        flags = workspace_quality(self.inventory).set_index("slide_id")[["flags"]]
        return [*tables, flags[flags["flags"] != ""]]


@dataclass(frozen=True, eq=False)
class ScoredTray(Tray):
    """One target of a result of `mil`, `probe` or `finetune`."""

    entry: Entry
    scores: StoredScores

    @property
    def title(self) -> str:
        return f"{_TITLES[self.entry.kind]} for {self.scores.target.name}: {self.entry.variant or self.entry.key}"

    @cached_property
    def calls(self) -> dict[str, pd.DataFrame]:
        return scored_calls(self.scores)

    @cached_property
    def held_out(self) -> pd.DataFrame:
        """The rows of splits.csv in which each slide is most held out."""
        return most_held_out(self.scores.splits, ["slide_id"])

    @cached_property
    def features_by_fold(self) -> dict[int, UPath]:
        with suppress(FileNotFoundError), fields_of(path := self.entry.folder / "features.json"):
            return {int(fold): self.inventory.out / "features" / key for fold, key in read_json(path).items()}
        return {}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of the slides that the classifiers saw, or of the feature files if the user brought those."""
        with suppress(FileNotFoundError), fields_of(path := self.entry.folder / "fingerprints.json"):
            return dict(read_json(path)["slides"])
        return {}

    def _feature_folders(self) -> list[UPath]:
        own = [folder for folder in self.features_by_fold.values() if folder.exists()]
        return own[:1] or super()._feature_folders()

    def _tables(self) -> list[pd.DataFrame]:
        own = shown_labels(self.scores, self.held_out.drop_duplicates("slide_id")).set_index("slide_id")
        others = super()._tables()
        # The cohort's labels are those of the last command's first variant and target.
        if len(self.scores.targets) > 1 or self.entry.variant or not self.entry.is_latest:
            others = [table.drop(columns=["label", "group", "split"], errors="ignore") for table in others]
        return [own, *others]


@dataclass(frozen=True, eq=False)
class PredictedTray(Tray):
    """A result of `predict`. Its slides may bear the IDs of others, so they are told by their paths."""

    entry: Entry
    predictions: pd.DataFrame  # By slide, or by patient if that is the bag. No record says whose each slide is.

    @property
    def title(self) -> str:
        named = "".join(f" for {name}" for name in self.predictions["target"].dropna()[:1])
        return f"New slides{named}: {self.entry.key}"

    @cached_property
    def manifest(self) -> pd.DataFrame:
        path = self.entry.folder / "manifest.csv"
        return read_table(path, ["slide_id", "path", "status", "reason"]).set_index("slide_id")

    @cached_property
    def calls(self) -> dict[str, pd.DataFrame]:
        # Of classes named 0 and 1, the call at the cutoff would pass for a probability.
        others = [*COLUMNS, "target", "unfamiliar", "distance", "call_at_cutoff"]
        calls = self.predictions.drop(columns=others, errors="ignore")
        return {self.entry.key.rpartition("-")[0]: worded(calls, self.predictions["label"])} if len(calls) else {}

    @cached_property
    def sets(self) -> list[SlideSet]:
        entries = (entry for entry in self.inventory.of("features") if entry.key.startswith("predict-"))
        found = [SlideSet.of(entry.folder) for entry in entries]
        return sorted(found, key=lambda slide_set: -len(self._own(slide_set)))

    @cached_property
    def bags(self) -> dict[str, UPath]:
        paths = {str(name): as_path(path) for name, path in self.manifest["path"].dropna().items()}
        brought = {name: path for name, path in paths.items() if path.suffix in FEATURE_SUFFIXES and path.exists()}
        return brought or super().bags

    def _own(self, slide_set: SlideSet) -> pd.DataFrame:
        slides = slide_set.slides
        return slides[slides["path"] == self.manifest["path"].reindex(slides.index)]

    def _tables(self) -> list[pd.DataFrame]:
        table = self.predictions
        odd = table["unfamiliar"].eq(True).map({True: "unlike the training slides", False: None})
        flags = ["; ".join(filter(pd.notna, both)) or None for both in zip(odd, table["flags"], strict=True)]
        return [table.assign(flags=flags, group=table["label"]), _failures(self.manifest)]


def _failures(manifest: pd.DataFrame) -> pd.DataFrame:
    """Give every slide a row, and say why where it has failed or is empty."""
    status, reason = manifest["status"].astype("str"), manifest["reason"].astype("str")
    return pd.DataFrame({"flags": (status + (": " + reason).fillna("")).where(status != "ok", reason)})


def list_trays(inventory: Inventory, given: Given) -> Sequence[Tray]:
    """The last command's come first."""
    latest: list[Tray] = []
    others: list[Tray] = []
    for entry in inventory.of(*_TITLES, "predictions"):
        try:
            (latest if entry.is_latest else others).extend(_trays_of(inventory, given, entry))
        except (InputError, OSError) as error:
            log.warning("The viewer leaves out %s/%s. %s", entry.kind, entry.key, error)
    plain = [Tray(inventory, given)] * bool((inventory.out / "cohort.csv").exists() or inventory.of("qc", "tiles"))
    return [*latest, *plain, *others] or [Tray(inventory, given)]


def _trays_of(inventory: Inventory, given: Given, entry: Entry) -> list[Tray]:
    if not entry.is_finished:
        return []
    if entry.kind == "predictions":
        table = read_table(entry.folder / "predictions.csv", ["slide_id"]).set_index("slide_id")
        columns = table.columns.union(["label", "flags", "unfamiliar", "target"], sort=False)
        return [PredictedTray(inventory, replace(given, features={}), entry, table.reindex(columns=columns))]
    return [ScoredTray(inventory, given, entry, scores) for scores in StoredScores(entry.folder).each()]
