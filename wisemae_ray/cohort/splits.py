"""Split a cohort by patient or site, in a way that lasts as the cohort changes."""

from collections.abc import Mapping, Sequence

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.allotment import Group, allot
from wisemae_ray.cohort.barcodes import barcode_patient
from wisemae_ray.cohort.grouping import count_patients, link
from wisemae_ray.cohort.history import History
from wisemae_ray.cohort.matching import patient_key
from wisemae_ray.cohort.own_split import OwnFold, own_folds
from wisemae_ray.cohort.records import SPLITS, Cohort, counted
from wisemae_ray.config.split import SplitSettings
from wisemae_ray.console import log, some
from wisemae_ray.errors import InputError

MIN_PATIENTS_PER_CLASS = len(SPLITS)


def assign_splits(
    cohort: Cohort,
    settings: SplitSettings,
    out: UPath,
    *,
    save: bool,
    contents: Mapping[str, str] | None = None,
    notes: list[str] | None = None,
) -> pd.DataFrame:
    """Return slide_id, patient, label, fold and split, for labelled and unlabelled slides alike.

    Args:
        save: Record the assignments in OUT/splits, after which they last.
        contents: A hash of each slide's bytes. With it, a renamed or copied slide keeps its split.
        notes: Receives what the user should know. Without it, that is logged.
    """
    said: list[str] = []
    ids, labels = cohort.slides["slide_id"].tolist(), cohort.slides["label"].tolist()
    slides = cohort.slides.assign(fingerprint=[(contents or {}).get(slide_id) or "" for slide_id in ids])
    patients = _link_patients(slides, said)
    own = own_folds(cohort, settings, dict(zip(ids, patients, strict=True)), said)
    if own and settings.folds not in (1, len(own)):
        said.append(f"split.folds is not used, since your own split wins. That has {len(own)}.")
    groups = _link_sites(slides, patients) if settings.by == "site" else patients
    history = History(out, cohort.unit, settings, own_folds=len(own))
    earlier = history.recall(slides, groups, said)

    if own:
        rows = [_complete(fold, ids, patients, groups, labels, settings, earlier[at]) for at, fold in enumerate(own)]
    else:
        by_group = _draw(count_patients(groups, patients, labels), settings, earlier)
        # A patient with no label can be neither tested nor validated on, so they serve pretraining.
        rows = [[fold.get(group, "train") for group in groups] for fold in by_group]
    table = pd.concat([slides.assign(fold=fold, split=splits) for fold, splits in enumerate(rows)], ignore_index=True)
    if own:
        unplaced = [slide_id not in fold.splits for fold in own for slide_id in ids]
        table["label"] = table["label"].mask(unplaced, None)
        table = table[[slide_id not in fold.dropped for fold in own for slide_id in ids]]
    if save:
        history.record(table)
    if notes is None:
        for note in said:
            log.warning("%s", note)
    else:
        notes += said
    return table[["slide_id", "patient", "label", "fold", "split"]].reset_index(drop=True)


def check_trainable(splits: pd.DataFrame) -> None:
    """Refuse a split on which no classifier can be trained, stopped early and tested."""
    labelled = splits.dropna(subset="label")
    patients = labelled.groupby("label")["patient"].nunique()
    if patients.empty:
        raise InputError(
            "No slide has a label. Give a table with --labels, its column with --label_column, or a --label_pattern."
        )
    if len(patients) == 1:
        raise InputError(f"Every label is {patients.index[0]!r}, but two classes are needed. Check label_column.")
    if len(small := patients[patients < MIN_PATIENTS_PER_CLASS]):
        example = labelled.drop_duplicates("label").set_index("label")["slide_id"]
        names = [f"{label!r} has {count} (as {example[label]})" for label, count in small.items()]
        raise InputError(
            f"A class needs {MIN_PATIENTS_PER_CLASS} patients to be split, but {some(names)}. Correct the label, "
            "merge it with another, or leave it blank."
        )
    remedy = "Label more patients, correct your own split, or draw a new one with another split.seed."
    for fold in splits["fold"].unique():
        rows = labelled[labelled["fold"] == fold]
        where = f" of fold {fold}" if splits["fold"].max() else ""
        if empty := [split for split in SPLITS if not (rows["split"] == split).any()]:
            raise InputError(f"No labelled slide is in the {empty[0]} split{where}. {remedy}")
        if absent := sorted(set(patients.index) - set(rows["label"][rows["split"] == "train"])):
            raise InputError(f"The train split{where} has no slide of {some([*map(repr, absent)])}. {remedy}")


def _link_patients(slides: pd.DataFrame, notes: list[str]) -> list[str]:
    """Name each slide's patient, merging 007 with 7, and those who share a barcode or a file's bytes."""
    names = slides["patient"].tolist()
    patients = link(names, map(patient_key, names), map(barcode_patient, slides["slide_id"]))
    merged = link(patients, slides["fingerprint"])
    copies = [name for name, before, after in zip(slides["slide_id"], patients, merged, strict=True) if before != after]
    if 2 * len(set(merged)) < len(set(patients)):
        notes.append("Most slides are copies of others. That can try the software out, but its scores mean nothing.")
        slides["fingerprint"] = ""
        return patients
    notes += counted("Slides whose patient shares an identical file with another, and so their split", copies)
    return merged


def _link_sites(slides: pd.DataFrame, patients: list[str]) -> list[str]:
    groups = link(patients, slides["site"])
    sited = {group for group, site in zip(groups, slides["site"], strict=True) if site}
    needed = slides["label"].notna() if slides["label"].notna().any() else [True] * len(slides)
    rows = zip(slides["slide_id"], groups, needed, strict=True)
    if lacking := [slide_id for slide_id, group, is_needed in rows if is_needed and group not in sited]:
        raise InputError(f"split.by is site, but {some(lacking)} have none. Give the label table a full site column.")
    if len(sited) < len(SPLITS):
        raise InputError(
            f"split.by site needs {len(SPLITS)} sites that share no patient, and there are {len(sited)}. Split by "
            "patient, or bring your own split."
        )
    return groups


def _draw(
    groups: Mapping[str, Group], settings: SplitSettings, earlier: Sequence[Mapping[str, str]]
) -> list[dict[str, str]]:
    """Return each fold's split of the groups."""
    if settings.folds == 1:
        placed = {group: SPLITS.index(split) for group, split in earlier[0].items()}
        parts = allot(groups, settings.ratios, placed, str(settings.seed))
        return [dict(earlier[0]) | {group: SPLITS[part] for group, part in parts.items()}]

    if len(groups) < settings.folds:
        raise InputError(f"split.folds is {settings.folds}, but there are only {len(groups)} {settings.by}s to test.")
    placed = {group: at for at, fold in enumerate(earlier) for group, split in fold.items() if split == "test"}
    testable = {name: group for name, group in groups.items() if name in placed or name not in earlier[0]}
    tested_in = allot(testable, [1] * settings.folds, placed, str(settings.seed))
    folds = []
    for at, before in enumerate(earlier):
        rest = {name: group for name, group in groups.items() if tested_in.get(name) != at}
        tested = {name: "test" for name in groups if name not in rest}
        folds.append(dict(before) | tested | _carve_validation(rest, settings, before, at))
    return folds


def _carve_validation(
    groups: Mapping[str, Group], settings: SplitSettings, earlier: Mapping[str, str], fold: int
) -> dict[str, str]:
    placed = {group: SPLITS.index(split) for group, split in earlier.items() if split != "test"}
    parts = allot(groups, settings.ratios[:2], placed, f"{settings.seed}/{fold}")
    return {group: SPLITS[part] for group, part in parts.items()}


def _complete(
    own: OwnFold,
    ids: list[str],
    patients: list[str],
    groups: list[str],
    labels: list[str | None],
    settings: SplitSettings,
    earlier: Mapping[str, str],
) -> list[str]:
    """Return every slide's split. One that the user did not place follows its patient, or else is for training."""
    stated = {patient: own.splits[name] for name, patient in zip(ids, patients, strict=True) if name in own.splits}
    splits = [stated.get(patient, "train") for patient in patients]
    if "val" in splits:
        return splits
    training = [at for at, split in enumerate(splits) if split == "train"]
    counts = count_patients(
        [groups[at] for at in training],
        [patients[at] for at in training],
        [labels[at] if ids[at] in own.splits else None for at in training],
    )
    carved = _carve_validation(counts, settings, earlier, 0)
    return [
        carved.get(group, split) if split == "train" else split for group, split in zip(groups, splits, strict=True)
    ]
