"""A study's labelled slides as cases with their bags: a BagSet for each target and fold."""

from collections.abc import Mapping, Sequence

import pandas as pd

from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.cohort.cells import spelled_as
from wisemae_ray.cohort.records import HELD_OUT
from wisemae_ray.cohort.seen import salted_hashes
from wisemae_ray.cohort.splits import check_trainable
from wisemae_ray.console import some
from wisemae_ray.errors import InputError
from wisemae_ray.stages.encoder_refs import EncoderRef
from wisemae_ray.stages.study import Study
from wisemae_ray.targets.target import Target
from wisemae_ray.workspace.file_sets import FileSet


def is_by_patient(target: Target, unit: str) -> bool:
    return unit == "patient" or (unit == "auto" and target.kind == "survival")


def bag_sets(
    study: Study,
    files: Mapping[tuple[int, int], FileSet],
    encoders: Mapping[int, EncoderRef],
    unit: str,
    levels: int = 1,
) -> list[BagSet]:
    """Return the labelled cases that have files, by target and then by fold. `unit` is as mil.unit."""
    if not study.targets:
        raise InputError(
            "No slide has a label. Give a table with --labels, its column with --label_column, or a --label_pattern."
        )
    sites = pd.concat([cohort.slides for cohort in study.inputs.cohorts]).set_index("slide_id").site
    by_encoder = {fold: (encoders[fold].seen if encoders else study.inputs.seen).hashes() for fold in study.folds}
    bags = []
    for target in study.targets:
        try:
            check_trainable(labelled := study.rows_of(target), target, study.config.split)
        except InputError as error:
            raise InputError(f"For the target {target.name}: " * (len(study.targets) > 1) + str(error)) from None
        for fold, rows in labelled.dropna(subset="label").sort_values("slide_id").groupby("fold"):
            at_levels = [files[fold, level] for level in range(levels)]
            lost = {name for level in at_levels for name in level.failed}
            rows = rows.assign(site=rows.slide_id.map(sites))[rows.slide_id.isin(at_levels[0].files.keys() - lost)]
            learnt_from = filter(None, map(study.inputs.contents.get, rows.slide_id[~rows.split.isin(HELD_OUT)]))
            fitted = target.fitted_to(rows[rows.split == "train"])
            slides = BagSet(
                rows=rows, target=fitted, levels=at_levels, seen=by_encoder[fold] | salted_hashes(learnt_from)
            )
            bags.append(slides.by_patient() if is_by_patient(target, unit) else slides)
    return bags


def variables_by_case(study: Study, bags: Sequence[BagSet], names: Sequence[str]) -> pd.DataFrame:
    """Return these covariates or subgroups as text, indexed by one target's cases. A case's slides must agree."""
    slides = {case: found.slides.get(case, [case]) for found in bags for case in found.rows.slide_id}
    table = {}
    for name in names:
        values = dict(study.inputs.cohort.variables.get(name, {}))
        if not values:
            raise InputError(
                f"No slide has a value for {name!r}. Fill that column in, or leave it out of the settings."
            )
        theirs = study.inputs.external.variables[name] if study.inputs.external else {}
        values |= zip(theirs, spelled_as(sorted(set(values.values())), theirs.values()), strict=True)
        found = {case: {values[slide] for slide in own if slide in values} for case, own in slides.items()}
        if torn := [f"{case} ({' and '.join(sorted(own))})" for case, own in found.items() if len(own) > 1]:
            raise InputError(
                f"The slides of {some(torn)} differ in {name!r}, though each patient is one case here. Give a "
                "patient's slides one value, or leave that column out."
            )
        table[name] = [next(iter(own), None) for own in found.values()]
    return pd.DataFrame(table, list(slides), dtype=object)
