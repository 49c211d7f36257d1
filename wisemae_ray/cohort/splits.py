"""Split a cohort by patient or site. An assignment lasts for as long as something depends on it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.barcodes import barcode_patient
from wisemae_ray.cohort.grouping import count_patients, link
from wisemae_ray.cohort.matching import patient_key
from wisemae_ray.cohort.own_split import OwnFold, own_folds
from wisemae_ray.cohort.records import SPLITS, Cohort, counted
from wisemae_ray.cohort.split_records import SplitRecord
from wisemae_ray.cohort.stratify import Group, stratify
from wisemae_ray.config.split import SplitSettings
from wisemae_ray.console import some
from wisemae_ray.errors import InputError
from wisemae_ray.targets.target import Target
from wisemae_ray.workspace.keys import Result, digest

Assignment = list[dict[str, str]]  # Each fold's split, by group.


@dataclass(frozen=True, kw_only=True, eq=False)
class Splits:
    table: pd.DataFrame  # slide_id, patient, label, fold and split, for labelled and unlabelled slides alike.
    notes: list[str]
    # The records as they will be once something is trained. Until then a false start fixes nothing.
    of_encoders: SplitRecord
    of_classifiers: SplitRecord
    stored: pd.DataFrame  # The encoders' record as it was read.

    def keep_for_encoders(self) -> None:
        now = SplitRecord.read(self.of_encoders.path, self.table["fold"].max() + 1).rows
        both = now.merge(self.of_encoders.rows, on=["slide_id", "fold"])
        if not now.equals(self.stored) and (both["split_x"] != both["split_y"]).any():
            raise InputError(f"Another command changed {self.of_encoders.path} meanwhile. Run this one again.")
        SplitRecord(self.of_encoders.path, now).updated(self.of_encoders.rows).write()


def assign_splits(
    cohort: Cohort,
    strata_of: Mapping[str, Sequence[str]],
    settings: SplitSettings,
    out: UPath,
    *,
    is_pinned: bool,
    contents: Mapping[str, str] | None = None,
    pretrained_on: Callable[[pd.DataFrame], pd.DataFrame] = lambda table: table,
    peers: Sequence[Splits] = (),
) -> Splits:
    """Split the patients, as far as possible as they were split before.

    Args:
        strata_of: By labelled slide, a stratum for each of its targets. Every split gets its share of each.
        is_pinned: Whether an encoder that rests on the record will be used. Then nobody in that record moves.
        contents: What tells each slide's file from others. With it, a renamed or copied slide keeps its split.
        pretrained_on: Takes the table to the rows that a new encoder would depend on.
        peers: The splits of a sweep's earlier variants, which count as recorded.
    """
    notes: list[str] = []
    ids = cohort.slides["slide_id"].tolist()
    slides = cohort.slides.assign(fingerprint=[(contents or {}).get(slide_id) or "" for slide_id in ids])
    stratum_of = {slide_id: "; ".join(own) for slide_id, own in strata_of.items()}
    strata = [strata_of.get(slide_id, ()) for slide_id in ids]
    patients = _link_patients(slides, notes)
    own = own_folds(cohort, settings, dict(zip(ids, patients, strict=True)), notes)
    if own and settings.folds not in (1, len(own)):
        notes.append(f"split.folds is not used, since your own split sets the number of folds ({len(own)}).")
    groups = _link_sites(slides, patients) if settings.by == "site" else patients
    counts, folds = count_patients(groups, patients, strata), len(own) or settings.folds

    def split(*records: SplitRecord) -> list[list[str]]:
        """Return each fold's split of every slide. A later record wins."""
        earlier: Assignment = [{} for _ in range(folds)]
        for record in records:
            for fold, found in record.recall(slides, groups, settings.by).items():
                # Once tissue may have been trained on, its patient can never be tested.
                earlier[fold] |= {group: min(splits, key=SPLITS.index) for group, splits in found.items()}
        if own:
            return [
                _complete(fold, ids, patients, groups, strata, settings, earlier[at]) for at, fold in enumerate(own)
            ]
        # A patient with no label can be neither tested nor validated on, so they serve pretraining.
        return [[fold.get(group, "train") for group in groups] for fold in _draw(counts, settings, earlier)]

    def held_out(splits: list[list[str]]) -> Counter[tuple[int, str, str]]:
        rows = ((at, *row) for at, fold in enumerate(splits) for row in zip(fold, strata, patients, strict=True))
        cases = {(at, part, name, patient) for at, part, own, patient in rows for name in own if part != "train"}
        return Counter(case[:3] for case in cases)

    of_encoders, recorded = _read_records(out, cohort.unit, settings, len(own), peers)
    pins = [of_encoders] * is_pinned
    of_classifiers = next((record for record in recorded if record.is_about(stratum_of)), None)
    splits = fresh = split(*pins)
    if earlier := of_classifiers or (of_encoders if len(of_encoders.rows) and not is_pinned else None):
        if _is_as_even(held_out(inherited := split(earlier, *pins)), held_out(fresh)):
            splits = inherited
        elif of_classifiers:
            notes.append("The earlier split no longer suits these labels, so a new one is drawn.")
    if is_pinned and not own and len(of_encoders.rows):
        torn = of_encoders.recall(slides, groups, settings.by).values()
        merged = sorted({group for fold in torn for group, parts in fold.items() if len(parts) > 1})
        notes += counted("Patients whose slides were in two splits, and now go to train, or else to val", merged)
        if not _is_as_even(pinned := held_out(splits), free := held_out(unpinned := split())):
            tested, usual = (
                sum(
                    len({who for who, own, part in zip(patients, strata, fold, strict=True) if own and part == "test"})
                    for fold in each
                )
                for each in (splits, unpinned)
            )
            lacking = sorted({f"{at[2]!r} in {at[1]}" for at in free if not pinned[at]})
            notes.append(_cost_of_pins(len(set(compress(patients, strata))), tested, usual, lacking, settings))

    table = pd.concat([slides.assign(fold=fold, split=parts) for fold, parts in enumerate(splits)], ignore_index=True)
    if own:
        table["label"] = table["label"].mask([slide_id not in fold.splits for fold in own for slide_id in ids], None)
        table = table[[slide_id not in fold.dropped for fold in own for slide_id in ids]]
    path = of_encoders.path.with_stem(f"{of_encoders.path.stem}-labels-{digest(stratum_of)}")
    scored = table.dropna(subset="label")
    return Splits(
        table=table[["slide_id", "patient", "label", "fold", "split"]].reset_index(drop=True),
        notes=notes,
        of_encoders=of_encoders.updated(pretrained_on(table).drop(columns="label")),
        of_classifiers=(of_classifiers or SplitRecord.read(path, folds)).updated(
            scored.assign(label=scored["slide_id"].map(stratum_of))
        ),
        stored=SplitRecord.read(of_encoders.path, folds).rows,
    )


def check_trainable(splits: pd.DataFrame, target: Target, settings: SplitSettings) -> None:
    """Refuse a split, with one target's labels, on which no model can be trained, chosen and tested as is asked."""
    labelled = splits[splits["label"].notna() & splits["split"].isin(SPLITS)]
    if labelled.empty:
        raise InputError(f"No slide has a label for {target.name} and can be used. Check the table and your split.")
    target.check(labelled)
    labelled = labelled.assign(stratum=target.strata(labelled))
    remedy = "Label more patients, check split.ratios or your own split, or draw a new one with another split.seed."
    for fold in splits["fold"].unique():
        rows = labelled[labelled["fold"] == fold]
        where = f" of fold {fold}" if splits["fold"].max() else ""
        if empty := [split for split in compress(SPLITS, settings.ratios) if not (rows["split"] == split).any()]:
            raise InputError(f"No labelled slide is in the {empty[0]} split{where}. {remedy}")
        trained = set(rows["stratum"][rows["split"] == "train"])
        # A number or a risk can be learnt from a part of its range.
        if (absent := sorted(set(labelled["stratum"]) - trained)) and (target.has_classes or len(trained) < 2):
            raise InputError(f"The train split{where} has no slide of {some([*map(repr, absent)])}. {remedy}")


def _read_records(
    out: UPath, unit: str, settings: SplitSettings, own_folds: int, peers: Sequence[Splits]
) -> tuple[SplitRecord, list[SplitRecord]]:
    """Return the encoders' record of this way of splitting, and the classifiers'."""
    folds = own_folds or settings.folds
    shares = [round(share / sum(settings.ratios), 9) for share in settings.ratios]
    name = f"{unit}s-by-{settings.by}{'-own' * bool(own_folds)}-folds{folds}-seed{settings.seed}"
    path = out / "splits" / f"{Result(out, 'splits', name, {'shares': shares}).key}.csv"
    alike = [peer for peer in reversed(peers) if peer.of_encoders.path == path]
    stored = [SplitRecord.read(found, folds) for found in sorted(path.parent.glob(f"{path.stem}-labels-*.csv"))]
    of_encoders = alike[0].of_encoders if alike else SplitRecord.read(path, folds)
    return of_encoders, [*(peer.of_classifiers for peer in alike), *stored]


def _is_as_even(held_out: Counter[tuple[int, str, str]], fresh: Counter[tuple[int, str, str]]) -> bool:
    """Compare patients by fold, split and stratum with a fresh draw's. A few corrected labels pass."""
    return held_out.total() >= 0.9 * fresh.total() - 1 and all(2 * held_out[at] >= fresh[at] for at in fresh)


def _cost_of_pins(patients: int, tested: int, usual: int, lacking: Sequence[str], settings: SplitSettings) -> str:
    return (
        f"An encoder was pretrained on this split before these labels were known, so {patients - tested:,} of "
        f"{patients:,} labelled patients cannot be tested. {tested:,} are, where a new split would test {usual:,}"
        f"{f', and there is no {some(lacking)}' if lacking else ''}. To start anew, with a new encoder, add "
        f"--split.seed {settings.seed + 1}."
    )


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
        parts = stratify(groups, settings.ratios, placed, str(settings.seed))
        return [dict(earlier[0]) | {group: SPLITS[part] for group, part in parts.items()}]

    if len(groups) < settings.folds:
        raise InputError(f"split.folds is {settings.folds}, but there are only {len(groups)} {settings.by}s to test.")
    placed = {group: at for at, fold in enumerate(earlier) for group, split in fold.items() if split == "test"}
    testable = {name: group for name, group in groups.items() if name in placed or name not in earlier[0]}
    tested_in = stratify(testable, [1] * settings.folds, placed, str(settings.seed))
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
    parts = stratify(groups, settings.ratios[:2], placed, f"{settings.seed}/{fold}")
    return {group: SPLITS[part] for group, part in parts.items()}


def _complete(
    own: OwnFold,
    ids: list[str],
    patients: list[str],
    groups: list[str],
    strata: Sequence[Sequence[str]],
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
        [strata[at] if ids[at] in own.splits else () for at in training],
    )
    carved = _carve_validation(counts, settings, earlier, 0)
    return [
        carved.get(group, split) if split == "train" else split for group, split in zip(groups, splits, strict=True)
    ]
