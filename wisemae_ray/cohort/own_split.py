"""The split that the user brings: a file, a column of the label table, or a pattern of test slides."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from upath import UPath

from wisemae_ray.cohort.cells import fold_case, parse_split, split_named, text_or_none, tidy
from wisemae_ray.cohort.columns import parse_table
from wisemae_ray.cohort.discovery import expand, listed
from wisemae_ray.cohort.labels import slides_of_rows
from wisemae_ray.cohort.matching import SlideIndex, search_paths
from wisemae_ray.cohort.records import SPLITS, Cohort, counted
from wisemae_ray.cohort.sheets import Sheet, read_sheets
from wisemae_ray.config.split import SplitSettings
from wisemae_ray.console import some
from wisemae_ray.errors import InputError

Entry = tuple[str, str, str, list[str]]  # The fold, the split, the name as written, and its slides.


@dataclass(frozen=True)
class OwnFold:
    splits: dict[str, str]
    """By slide, for those that the user placed. A patient's slides agree."""
    dropped: set[str]
    """Slides whose patient is also in a more held-out split."""


def own_folds(cohort: Cohort, settings: SplitSettings, patients: Mapping[str, str], notes: list[str]) -> list[OwnFold]:
    """Return the user's folds, if any. `patients` has for each slide a name that those of one patient share."""
    slides = cohort.slides
    folds: list[tuple[str, list[tuple[str, str]]]] = []
    if settings.file:
        index, known = SlideIndex(slides["slide_id"]), dict(zip(slides["slide_id"], slides["patient"], strict=True))
        for path in (path for spec in listed(settings.file) for path in expand(spec)):
            folds += [(str(path), fold) for fold in _read_folds(path, index, known, notes)]
    elif settings.test_pattern:
        tested = search_paths("split.test_pattern", settings.test_pattern, cohort.paths)
        folds = [("split.test_pattern", [(slide_id, "test") for slide_id in tested])]
    elif not (stated := slides.dropna(subset="split")).empty:
        folds = [("The given split", list(zip(stated["slide_id"], stated["split"], strict=True)))]

    labelled = slides["slide_id"][slides["label"].notna()].tolist()
    resolved = []
    for source, placed in folds:
        named = {slide_id for slide_id, _ in placed}
        others = [slide_id for slide_id in labelled if slide_id not in named]
        if any(split == "train" for _, split in placed):
            notes += counted(f"{source} leaves out labelled slides, which no classifier will see", others)
        else:
            placed = placed + [(slide_id, "train") for slide_id in others]
        resolved.append(_without_overlap(source, placed, patients, settings, notes))
    return resolved


def _without_overlap(
    source: str, placed: list[tuple[str, str]], patients: Mapping[str, str], settings: SplitSettings, notes: list[str]
) -> OwnFold:
    splits_of: dict[str, set[str]] = defaultdict(set)
    for slide_id, split in placed:
        splits_of[patients[slide_id]].add(split)
    torn = [
        f"{patient} ({' and '.join(sorted(splits, key=SPLITS.index))})"
        for patient, splits in sorted(splits_of.items())
        if len(splits) > 1
    ]
    if torn and settings.on_overlap == "error":
        raise InputError(
            f"{source} puts patients in two splits ({len(torn):,}): {some(torn, 20)}. Correct it, or add "
            "--split.on_overlap drop, which keeps their slides in test, or else those in val. "
            "Identical files count as one patient's."
        )
    kept = {
        slide_id: split for slide_id, split in placed if split == max(splits_of[patients[slide_id]], key=SPLITS.index)
    }
    dropped = {slide_id for slide_id, _ in placed if slide_id not in kept}
    notes += counted(f"Slides dropped because their patients ({len(torn):,}) are also in val or test", sorted(dropped))
    return OwnFold(kept, dropped)


def _read_folds(
    path: UPath, index: SlideIndex, patients: Mapping[str, str], notes: list[str]
) -> list[list[tuple[str, str]]]:
    sheets = read_sheets(path)
    sheet = max(sheets, key=lambda sheet: len(sheet.rows))
    entries = list(_by_columns(sheet, index)) or list(_by_rows(sheet, index, patients))
    notes += counted(f"Names in {path} without a slide", sorted({name for _, _, name, slides in entries if not slides}))
    folds: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for fold, split, _, slides in entries:
        folds[fold] += [(slide_id, split) for slide_id in slides]
    if not any(folds.values()):
        names = some([name for _, _, name, _ in entries], 3) or "no names"
        raise InputError(f"{path} names none of the slides. It has {names}; the slides are {some(index.ids, 3)}.")
    return [folds[fold] for fold in sorted(folds, key=lambda fold: (len(fold), fold)) if folds[fold]]


def _by_columns(sheet: Sheet, index: SlideIndex) -> Iterator[Entry]:
    """Read CLAM's layouts: a column for each split, of names or of True and False."""
    for at, header in enumerate(sheet.rows[:30]):
        columns = {column: split for column, cell in enumerate(header) if (split := split_named(cell))}
        if len(set(columns.values())) < 2:
            continue
        cells = [
            (row[0], tidy(row[column]), split) for row in sheet.rows[at + 1 :] for column, split in columns.items()
        ]
        if all(fold_case(cell) in ("true", "false") for _, cell, _ in cells):
            named = [(tidy(first), split) for first, cell, split in cells if fold_case(cell) == "true"]
        else:
            named = [(cell, split) for _, cell, split in cells if text_or_none(cell)]
        for (name, split), slides in zip(named, index.match([name for name, _ in named]), strict=True):
            yield "", split, name, slides
        return


def _by_rows(sheet: Sheet, index: SlideIndex, patients: Mapping[str, str]) -> Iterator[Entry]:
    """Read a row for each slide or patient, with its split, its split in a fold, or only the fold that tests it."""
    table = parse_table(sheet, index, {}, labelled=False)
    splits = table.values("split")
    if "split" not in table.columns:
        if found := [column for column, cell in enumerate(table.body.rows[0]) if split_named(cell)]:
            splits = [text_or_none(row[found[0]]) for row in table.body.rows]
        elif "fold" in table.columns:
            # A fold of -1 is never tested, as in scikit-learn.
            splits = ["test" if fold and fold != "-1" else None for fold in table.values("fold")]
        else:
            raise InputError(
                f"{sheet.name} is not a split. {table.describe_columns()}. It needs the columns train, val and "
                "test, or slide_id (or patient) and split or fold."
            )
    rows = zip(table.values("fold"), splits, table.names(), slides_of_rows(table, index, patients), strict=True)
    for row, (fold, split, name, slides) in enumerate(rows):
        if split and (slides or split_named(split)):
            yield fold_case(fold or ""), parse_split(split, table.where(row)), name, slides
