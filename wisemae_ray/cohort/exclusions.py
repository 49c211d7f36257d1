"""`exclude_slides`: the slides that the user leaves out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from posixpath import splitext
from typing import Self

from upath import UPath

from wisemae_ray.cohort.cells import tidy
from wisemae_ray.cohort.headers import header_key
from wisemae_ray.cohort.matching import SlideIndex
from wisemae_ray.cohort.records import Cohort, counted
from wisemae_ray.cohort.sheets import Sheet, read_sheets
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import as_path

_LIST_SUFFIXES = (".txt", ".list", ".csv", ".tsv", ".xlsx", ".xls", ".ods")
_HEADER = re.compile("(slide|file|image|wsi)s?(id|name|no|number)?")


@dataclass(frozen=True)
class Exclusions:
    rows: Sequence[Sequence[str]]  # Each holds the ways to read one name, the likeliest first.
    _left_out: set[str] = field(default_factory=set)
    _matched: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, entries: Sequence[str]) -> Self:
        rows: list[Sequence[str]] = []
        for entry in entries:
            if splitext(entry)[1].lower() in _LIST_SUFFIXES:
                rows += [row for sheet in read_sheets(as_path(entry)) for row in _names(sheet)]
            else:
                rows.append([tidy(entry)])
        return cls(rows)

    def without(self, paths: Mapping[str, UPath]) -> dict[str, UPath]:
        index = SlideIndex(paths)
        names = [next((name for name in row if index.knows(name)), row[-1]) for row in self.rows]
        for row, slides in zip(self.rows, index.match(names), strict=True):
            self._left_out.update(slides)
            self._matched.update(row[:1] if slides else ())
        if not (kept := {slide_id: path for slide_id, path in paths.items() if slide_id not in self._left_out}):
            raise InputError(f"exclude_slides leaves out all {len(paths):,} slides. List only those to leave out.")
        return kept

    def applied_to(self, cohort: Cohort) -> Cohort:
        """The tables are read with every slide there, so leaving one out changes what they say of no other."""
        if not self.rows:
            return cohort
        kept = cohort.slides[cohort.slides["slide_id"].isin(self.without(cohort.paths).keys())]
        return replace(cohort, slides=kept.reset_index(drop=True), unidentified=cohort.unidentified - self._left_out)

    def notes(self) -> list[str]:
        strays = [row[-1] for row in self.rows if row[0] not in self._matched]
        return [
            *counted("Slides that exclude_slides leaves out", sorted(self._left_out)),
            *counted("Names in exclude_slides that match no slide", strays),
        ]


def _names(sheet: Sheet) -> Iterator[list[str]]:
    """Read the column of slides under its header, or else the first, whose names may have been cut at their spaces."""
    headed = (
        (top, at)
        for top, (row, below) in enumerate(pairwise(sheet.rows[:10]))
        for at, cell in enumerate(row)
        if _HEADER.fullmatch(header_key(cell)) and cell != below[at]
    )
    first = min(next(at for at, cell in enumerate(row) if cell.strip()) for row in sheet.rows)
    top, column = next(headed, (-1, first))
    header = [header_key(cell) for cell in sheet.rows[top]] if top >= 0 else []
    flags = header.index("flags") if "flags" in header else column
    if (below := sheet.rows[top + 1 :]) and not any(row[column].strip() for row in below):
        raise InputError(
            f"{sheet.name} has rows, but its column {sheet.rows[top][column]!r} is empty. Name the slides there."
        )
    for row in below:
        if row[flags].strip() and (name := tidy(row[column])):
            yield [tidy(" ".join(row[column:])), name]
