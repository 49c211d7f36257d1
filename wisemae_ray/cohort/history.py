"""The record in OUT/splits of where every slide has been assigned."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.records import SPLITS, counted
from wisemae_ray.config.split import SplitSettings
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import read_table, write_table
from wisemae_ray.workspace.keys import Result

_COLUMNS = ["patient", "site", "slide_id", "fingerprint", "fold", "split"]


class History:
    """One file for each way of splitting, with a row for each slide and fold. Rows outlive their slides."""

    def __init__(self, out: UPath, unit: str, settings: SplitSettings, *, own_folds: int) -> None:
        self._folds = own_folds or settings.folds
        self._by = settings.by
        self._is_own = bool(own_folds)
        shares = [round(share / sum(settings.ratios), 9) for share in settings.ratios]
        name = f"{unit}s-by-{settings.by}{'-own' * self._is_own}-folds{self._folds}-seed{settings.seed}"
        self.path = out / "splits" / f"{Result(out, 'splits', name, {'shares': shares}).key}.csv"
        self._rows = self._read()

    def recall(self, slides: pd.DataFrame, groups: Sequence[str], notes: list[str]) -> list[dict[str, str]]:
        """Return each fold's earlier split of the groups that have one.

        A group whose slides were assigned apart takes the least held-out of their splits: once tissue may
        have been trained on, its patient can never be tested.
        """
        if self._rows.empty:
            return [{} for _ in range(self._folds)]
        heirs = self._heirs(slides, groups)
        seen: list[dict[str, set[str]]] = [defaultdict(set) for _ in range(self._folds)]
        for slide_id, fold, split in zip(
            *(self._rows[name].tolist() for name in ("slide_id", "fold", "split")), strict=True
        ):
            for group in heirs.get(slide_id, ()):
                seen[fold][group].add(split)
        if not self._is_own:
            merged = sorted({group for fold in seen for group, splits in fold.items() if len(splits) > 1})
            notes += counted(
                "Patients who now join slides from different splits, and take the least held-out one", merged
            )
        return [{group: min(splits, key=SPLITS.index) for group, splits in fold.items()} for fold in seen]

    def record(self, table: pd.DataFrame) -> None:
        absent = self._rows[~self._rows["slide_id"].isin(set(table["slide_id"]))]
        rows = pd.concat([table[_COLUMNS], absent]).astype(object).fillna("")
        known = self._rows.dropna(subset="fingerprint").drop_duplicates("slide_id").set_index("slide_id")["fingerprint"]
        rows["fingerprint"] = (
            rows["fingerprint"].where(rows["fingerprint"] != "", rows["slide_id"].map(known)).fillna("")
        )
        rows = rows.astype({"fold": int}).sort_values(["patient", "slide_id", "fold"])
        if rows.to_numpy().tolist() != self._rows.astype(object).fillna("").to_numpy().tolist():
            write_table(self.path, rows)

    def _heirs(self, slides: pd.DataFrame, groups: Sequence[str]) -> dict[str, set[str]]:
        """Map each recorded slide to the groups that its assignment now binds."""
        recorded = self._rows.drop_duplicates("slide_id")
        recorded_ids = recorded["slide_id"].tolist()

        def holders(column: str) -> list[str | None]:
            group_with = {value: group for value, group in zip(slides[column].tolist(), groups, strict=True) if value}
            return [group_with.get(value) for value in recorded[column].tolist()]

        # Assignments follow the tissue, so a corrected patient ID changes nothing.
        heirs = {
            slide_id: {group for group in found if group}
            for slide_id, *found in zip(recorded_ids, holders("slide_id"), holders("fingerprint"), strict=True)
        }
        bound = set().union(*heirs.values())
        here = {slide_id for slide_id, found in heirs.items() if found}
        # A name counts for slides that are gone, and for a patient or site whose slides are all new.
        for column in dict.fromkeys(["patient", self._by]):
            for slide_id, group in zip(recorded_ids, holders(column), strict=True):
                if group and (slide_id not in here or group not in bound):
                    heirs[slide_id].add(group)
        return heirs

    def _read(self) -> pd.DataFrame:
        if not self.path.exists():
            return pd.DataFrame(columns=_COLUMNS)
        try:
            rows = read_table(self.path)[_COLUMNS]
            sound = rows["split"].isin(SPLITS).all() and rows["fold"].isin(range(self._folds)).all()
            if not sound:
                raise ValueError("a split or a fold is unknown")
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{self.path} is damaged ({error.__cause__ or error}). Restore it rather than delete it: a new split "
                "could test encoders on patients that they have seen."
            ) from error
        return rows
