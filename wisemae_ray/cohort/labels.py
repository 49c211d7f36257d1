"""Join the rows of label tables to slides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from upath import UPath

from wisemae_ray.cohort.barcodes import barcode_patient
from wisemae_ray.cohort.cells import fold_case, parse_mpp, parse_split
from wisemae_ray.cohort.columns import Table, parse_table
from wisemae_ray.cohort.matching import SlideIndex, patient_in_name, patient_key
from wisemae_ray.cohort.records import counted
from wisemae_ray.cohort.sheets import read_sheets
from wisemae_ray.console import some
from wisemae_ray.errors import InputError

ROLES = ("patient", "label", "site", "split", "mpp")
_PARSERS = {"split": parse_split, "mpp": parse_mpp}


@dataclass
class Facts:
    """What the tables say."""

    values: dict[str, dict[str, Any]] = field(default_factory=lambda: {role: {} for role in ROLES})
    """By role, then by slide ID."""
    described: set[str] = field(default_factory=set)
    """The slides that have a row, or whose patient has one."""
    notes: list[str] = field(default_factory=list)


def read_tables(path: UPath, index: SlideIndex, chosen: Mapping[str, str], *, labelled: bool = True) -> list[Table]:
    """Read a file's tables. Of a workbook, those are the sheets that name any of the slides."""
    sheets = read_sheets(path)
    if len(sheets) == 1:
        return [parse_table(sheets[0], index, chosen, labelled=labelled)]
    tables, problems = [], []
    for sheet in sheets:
        try:
            table = parse_table(sheet, index, chosen, labelled=labelled)
        except InputError as problem:
            if any(index.knows(cell) for row in sheet.rows for cell in row):
                raise
            problems.append(problem)
        else:
            if any(slides_of_rows(table, index, {})):
                tables.append(table)
    if not tables:
        raise InputError(
            " ".join([f"No sheet of {path} names any of the slides ({some(index.ids, 3)}).", *map(str, problems)])
        )
    return tables


def slides_of_rows(table: Table, index: SlideIndex, patients: Mapping[str, str]) -> list[list[str]]:
    """Return the slides that each row is about, given the patients that are known so far."""
    if "slide" in table.columns:
        return index.match(table.names())
    keys = [patient_key(patient or "") for patient in table.values("patient")]
    slides: dict[str, list[str]] = {key: [] for key in keys if key}
    for slide_id in index.ids:
        known = patients.get(slide_id) or barcode_patient(slide_id)
        if (key := patient_key(known) if known else patient_in_name(slide_id, slides)) in slides:
            slides[key].append(slide_id)
    return [slides.get(key, []) for key in keys]


def gather(tables: Sequence[Table], index: SlideIndex) -> Facts:
    """Merge tables. A slide's own row comes before its patient's; rows of one kind must agree."""
    facts = Facts()
    for per_slide in (True, False):
        said: dict[str, dict[str, tuple[Any, Table, int]]] = {role: {} for role in ROLES}
        for table in tables:
            if ("slide" in table.columns) == per_slide:
                _add_table(table, index, facts, said)
        for role, values in said.items():
            facts.values[role] = {slide_id: value for slide_id, (value, *_) in values.items()} | facts.values[role]
    if tables and not facts.described:
        first = tables[0]
        raise InputError(
            f"No row of {first.body.name} names any of the slides. It has {some(first.names(), 3)}; the slides are "
            f"{some(index.ids, 3)}. {first.describe_columns()}; slide_column chooses the one with the slides' names."
        )
    _complete_patients(tables, index, facts)
    return facts


def _add_table(
    table: Table, index: SlideIndex, facts: Facts, said: dict[str, dict[str, tuple[Any, Table, int]]]
) -> None:
    matches = slides_of_rows(table, index, facts.values["patient"])
    names = table.names()
    facts.described.update(slide_id for slides in matches for slide_id in slides)
    facts.notes += counted(
        f"Rows of {table.body.name} without a slide",
        [
            name or f"row {number}"
            for name, slides, number in zip(names, matches, table.body.numbers, strict=True)
            if not slides
        ],
    )
    if "slide" in table.columns:
        inexact = [
            f"{name} as {slides[0]}"
            for name, slides in zip(names, matches, strict=True)
            if slides and not index.exact(name) and not barcode_patient(name)
        ]
        facts.notes += counted(
            f"Names in {table.body.name} taken for a slide that is spelled a little differently", inexact
        )

    for role in ROLES:
        parse = _PARSERS.get(role)
        for row, (text, slides) in enumerate(zip(table.values(role), matches, strict=True)):
            if text is None or not slides:
                continue
            value = parse(text, table.where(row)) if parse else text
            for slide_id in slides:
                first, its_table, its_row = said[role].setdefault(slide_id, (value, table, row))
                if first != value and fold_case(str(first)) != fold_case(str(value)):
                    raise InputError(
                        f"{slide_id} has the {role} {first!r} in {its_table.where(its_row)}, but {value!r} in "
                        f"{table.where(row)}. Correct or delete one of the rows."
                    )


def _complete_patients(tables: Sequence[Table], index: SlideIndex, facts: Facts) -> None:
    """Find patients for slides that the tables give none, lest a test patient's other slide be trained on."""
    patients = facts.values["patient"]
    known = {patient_key(name): name for name in sorted(set(patients.values()))}
    for slide_id in index.ids:
        if slide_id not in patients and not barcode_patient(slide_id) and (key := patient_in_name(slide_id, known)):
            patients[slide_id] = known[key]
    for table in tables:
        if "slide" not in table.columns or not any(names := table.values("patient")):
            continue
        for row, (name, patient) in enumerate(zip(table.names(), names, strict=True)):
            found = None if patient else index.exact(name)
            if found in facts.values["label"] and found not in patients and not barcode_patient(name):
                raise InputError(
                    f"{table.where(row)}: {found} has no patient, though other rows have one. Fill it in, since "
                    "a patient's slides must stay in one split; if it is unknown, repeat the slide's ID there."
                )
