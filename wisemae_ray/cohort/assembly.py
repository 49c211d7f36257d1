"""Put slides, tables and file names together into a cohort."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product

from upath import UPath

from wisemae_ray.cohort.barcodes import barcode_patient, barcode_site, is_normal_sample, patient_of
from wisemae_ray.cohort.cells import class_key, fold_case, mpp_or_none, split_named, text_or_none, usual_spellings
from wisemae_ray.cohort.columns import Choices
from wisemae_ray.cohort.discovery import expand, find_feature_files, find_slides, listed
from wisemae_ray.cohort.labels import Facts, gather, read_tables
from wisemae_ray.cohort.matching import SlideIndex, patient_key, search_paths
from wisemae_ray.cohort.outcomes import read_labels, roles_of, wanted_targets
from wisemae_ray.cohort.patient_column import refuse_other_groupings
from wisemae_ray.cohort.people import group_sections, infer_patients, one_name_each
from wisemae_ray.cohort.records import Cohort, counted, text_table
from wisemae_ray.cohort.tables import ABSENT, OUTCOMES, Table, sort_of
from wisemae_ray.config.root import Config
from wisemae_ray.config.targets import TargetSettings
from wisemae_ray.errors import InputError

SITE = "site"


def load_cohort(config: Config, *, is_external: bool = False) -> Cohort:
    """Find the slides, or else the feature files, and read what the tables and the pattern say of them."""
    if config.slides:
        found = find_slides(config.slides)
        paths, notes = found.paths, found.notes
    elif config.features:
        paths, notes = find_feature_files(config.features), []
    else:
        raise InputError("There are no slides to work on. Give a folder with --slides, or features with --features.")

    index, wanted = SlideIndex(paths), wanted_targets(config)
    roles = {role: entries for own in roles_of(wanted).values() for role, entries in own.items()}
    chosen = {role: entries for role, entries in {**_other_columns(config), **roles}.items() if entries}
    tables = read_tables(
        [path for spec in listed(config.labels) for path in expand(spec)],
        index,
        chosen,
        labelled="label" in roles,
        has_peers=bool(config.external),
    )
    unmet = _unmet_choices(tables, chosen)
    # A column of slides or patients may be meant for the other cohort, which need not have every target.
    for (role, entry), problem in unmet.items():
        if not (config.external and (is_external or role in ("slide", "patient") or ":" in entry)):
            raise InputError(problem)
    _refuse_outcome_as_covariate(tables, config.covariates)
    facts = gather(tables, index)
    notes += _lacking_labels(tables, facts) if "label" in roles and not (config.label_pattern or config.model) else []
    from_paths = _labels_in_paths(config.label_pattern, paths) if config.label_pattern else {}

    named = facts.values["patient"]
    unknown = [name for name in paths if name not in named and not barcode_patient(name)]
    sections = group_sections(unknown)
    facts.values["patient"] = named | sections
    cohort = describe(paths, facts, from_paths, wanted, tables)
    people, labels = (
        dict(zip(cohort.slides["slide_id"], cohort.slides[name], strict=True)) for name in ("patient", "label")
    )
    if cohort.labels or not config.model:
        refuse_other_groupings(tables, people, labels)
        notes += counted(
            "Slides that share a split, since they are named like sections of one specimen", sorted(sections)
        )
    if (tables or from_paths) and (cohort.labels or not config.model):
        notes += _unlabelled(labels, facts, given=facts.labelled | from_paths.keys())
    if (ungrouped := sum(bool(labels[name]) and name not in sections for name in unknown)) and not config.model:
        notes.append(
            f"No patient is given for {ungrouped:,} slides, so each is split as a patient of its own. If people "
            "have several slides, the test scores will be too high: add a patient column."
        )
    if not (facts.values["split"] or config.split.file or config.split.test_pattern):
        notes += _possible_split_columns(tables)

    is_transfer = config.slides and not config.model  # `predict` may be given the settings of the training.
    others = SlideIndex(find_slides(config.pretrain.slides).paths if config.pretrain.slides and is_transfer else ())
    mpps = {name: mpp for name, text in _column(tables, "mpp", others).items() if (mpp := mpp_or_none(text))}
    # In a table that is said to have no patients, a slide is its patient's only one.
    without = [table for table in tables if "patient" in table.chosen and "patient" not in table.columns]
    declared = {name for table in without for slides in table.matches for name in slides}
    return replace(
        cohort,
        notes=notes + cohort.notes,
        columns=[table.describe_roles() for table in tables],
        unidentified=frozenset(unknown if named else ()) - declared,
        patients=_other_patients(tables, others, people),
        mpps=mpps | facts.values["mpp"],
        variables={
            name: _variable(name, facts, cohort) for name in dict.fromkeys([*config.covariates, *config.subgroups])
        },
        unmet=unmet,
    )


def _other_columns(config: Config) -> dict[str, list[str]]:
    variables = {f"variable:{name}": [name] for name in (*config.covariates, *config.subgroups) if name != SITE}
    return {"slide": listed(config.slide_column), "patient": listed(config.patient_column)} | variables


def _refuse_outcome_as_covariate(tables: Sequence[Table], covariates: Sequence[str]) -> None:
    for table, name in product(tables, covariates):
        at = table.columns.get(f"variable:{name}")
        if any(sort_of(role) in OUTCOMES and own == at for role, own in table.columns.items()):
            raise InputError(
                f"The covariate {name!r} is a column that is to be predicted, so the clinical model would be told the "
                "answer. Leave it out of covariates, or study that target in a command of its own."
            )


def _variable(name: str, facts: Facts, cohort: Cohort) -> dict[str, str]:
    if name == SITE:  # It may come from barcodes.
        return dict(cohort.slides[["slide_id", SITE]].dropna().to_numpy().tolist())
    cells = facts.values[f"variable:{name}"]
    spelling = usual_spellings(cells.values(), key := class_key(cells.values()))
    return {slide_id: spelling[key(text)] for slide_id, text in cells.items()}


def describe(
    paths: Mapping[str, UPath],
    facts: Facts,
    other_labels: Mapping[str, str],
    wanted: Mapping[str, TargetSettings] | None = None,
    tables: Sequence[Table] = (),
) -> Cohort:
    """Make a row for each path. `other_labels` serve where the tables give none."""
    ids, notes = sorted(paths), list(facts.notes)
    patients, sites = facts.values["patient"], facts.values["site"]
    people = one_name_each(ids, patients)
    respelled = {
        f"{text} as {people[name]}"
        for name, text in patients.items()
        if text != people[name] and not barcode_patient(text)
    }
    notes += counted("Patients who are spelled in several ways", sorted(respelled))
    labels = read_labels(wanted or {"label": TargetSettings()}, tables, facts, people, other_labels, notes)
    site_spelling = usual_spellings(sites.values())

    def site(slide_id: str) -> str | None:
        coded = barcode_site(slide_id) or barcode_site(patients.get(slide_id, ""))
        # Published tables have TCGA's site 05 as the number 5.
        if slide_id not in sites or sites[slide_id].zfill(2) == coded:
            return coded
        return site_spelling[fold_case(sites[slide_id])]

    def all_labels(slide_id: str) -> str | None:
        return "; ".join(own.by_slide[slide_id] for own in labels.values() if slide_id in own.by_slide) or None

    slides = text_table(
        {
            "slide_id": ids,
            "path": [paths[slide_id] for slide_id in ids],
            "patient": [people[slide_id] for slide_id in ids],
            "site": [site(slide_id) for slide_id in ids],
            "label": [all_labels(slide_id) for slide_id in ids],
            "split": [facts.values["split"].get(slide_id) for slide_id in ids],
        }
    )
    return Cohort(slides=slides, labels=labels, notes=list(dict.fromkeys(notes)))


def _column(tables: Sequence[Table], role: str, index: SlideIndex) -> dict[str, str]:
    """Map the slides of another cohort to their cells."""
    cells: dict[str, str] = {}
    for table in tables:
        if index.ids and role in table.columns:
            names = table.names()
            matches = index.match(names) if "slide" in table.columns else index.match_groups(names, {})
            cells |= replace(table, matches=matches).by_slide(table.values(role))
    return cells


def _other_patients(tables: Sequence[Table], others: SlideIndex, people: Mapping[str, str]) -> dict[str, str]:
    if not others.ids:
        return {}
    patients = infer_patients([*{*people, *others.ids}], _column(tables, "patient", others) | dict(people))
    spelling = {
        patient_key(known): person
        for name, person in people.items()
        for known in (barcode_patient(name), person)
        if known
    }
    found = {name: patients.get(name) or patient_of(name) for name in others.ids}
    return {name: spelling.get(patient_key(patient), patient) for name, patient in found.items()}


def _unlabelled(labels: Mapping[str, str | None], facts: Facts, given: Collection[str]) -> list[str]:
    names = [name for name in labels if name not in given and not (is_normal_sample(name) and name in facts.described)]
    blank = [name for name in names if name in facts.described] if facts.labelled else []
    return [
        *counted("Slides without a row, so unlabelled", [name for name in names if name not in facts.described]),
        *counted("Slides with a blank label, so unlabelled", blank),
    ]


def _possible_split_columns(tables: Sequence[Table]) -> list[str]:
    return [
        f"Column {table.column_name(at)} of {table.body.name} looks like a split, but is not used. To keep that "
        "split, give the column the header 'split'."
        for table in tables
        for at in table.unused()
        if (cells := {row[at].strip() for row in table.body.rows} - {""}) and all(map(split_named, cells))
    ] + [
        f"The folds in {table.body.name} are not used. To test on each in turn, also give the table as split.file."
        for table in tables
        if "fold" in table.columns
    ]


def _unmet_choices(tables: Sequence[Table], chosen: Choices) -> dict[tuple[str, str], str]:
    """Say, by role and entry, which settings have no effect. Refuse one that would have more than was meant."""
    unmet = {}
    for role, entries in chosen.items():
        setting = "covariate or subgroup" if sort_of(role) == "variable" else f"{sort_of(role)}_column"
        if not tables:
            raise InputError(f"A {setting} is set, but there is no table. Give one with --labels.")
        if ABSENT in entries and len(tables) > 1:
            raise InputError(f"There are several tables, so say which has none, as in {tables[-1].flag(role, None)}.")
        for entry in entries:
            if not any(table.chosen.get(role) == entry for table in tables):
                advice = " Each table takes only the first of the list that it has." if len(entries) > 1 else ""
                unmet[role, entry] = (
                    f"{tables[0].body.name} has no {setting} {entry!r}. {tables[0].describe_columns(entry)}.{advice}"
                )
    return unmet


def _lacking_labels(tables: Sequence[Table], facts: Facts) -> list[str]:
    """Name the tables that leave all their slides unlabelled for want of a column."""
    notes, labelled = [], facts.labelled
    for table in tables:
        is_labelled = any(name in labelled for slides in table.matches for name in slides)
        if not (is_labelled or "label" in table.columns or "label" in table.chosen):
            notes.append(
                f"{table.body.name} has no column that is known to hold labels. {table.describe_columns()}. Choose "
                "one with label_column, or take labels from the slides' paths with label_pattern."
            )
            if len(table.columns) == 1 and not facts.values["label"]:
                raise InputError(notes[-1])
    return notes


def _labels_in_paths(pattern: str, paths: Mapping[str, UPath]) -> dict[str, str]:
    def label(found: re.Match[str]) -> str:
        groups = [found["label"]] if "label" in found.re.groupindex else found.groups() or [found[0]]
        return next(filter(None, groups), "")

    matches = search_paths("label_pattern", pattern, paths)
    return {slide_id: text for slide_id, found in matches.items() if (text := text_or_none(label(found)))}
