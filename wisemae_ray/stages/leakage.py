"""Refuse an encoder that has seen a study's test patients."""

from collections.abc import Iterable, Mapping

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.overlap import shared_people
from wisemae_ray.console import log, some
from wisemae_ray.encoders.identity import identify
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.job import is_finished
from wisemae_ray.stages.study import Study
from wisemae_ray.workspace.files import read_table, unless_read_only, write_table

_TRAINED_ON = "trained_on.csv"


def check_supplied(study: Study) -> None:
    """Check the encoder that a study is given or starts from, also behind features that a workspace made."""
    config = study.config
    if config.features:
        folders = {path.parent for path in study.cohort.slides.path}
        listed = {f"The encoder behind {folder}": _slides_behind(study, folder) for folder in folders}
        _refuse_seen(study, dict.fromkeys(study.folds, listed))
    elif spec := config.encoder or config.pretrain.init:
        check_unseen(study, dict.fromkeys(study.folds, spec))


def check_unseen(study: Study, encoders: dict[int, str]) -> None:
    """`encoders` are by fold: those that the study will use, or start from."""
    _refuse_seen(study, {fold: {spec: pretraining_slides(study, spec)} for fold, spec in encoders.items()})


def record_slides_behind(study: Study, spec: str, features: UPath) -> None:
    """Keep with the features what their encoder has seen, since they may be copied or outlast it."""
    trained_on = pretraining_slides(study, spec)
    if trained_on is None and identify(spec, study.config.seed).name != "wisemae":
        trained_on = pd.DataFrame(columns=["slide_id", "patient", "content"])
    if trained_on is not None:
        with unless_read_only():
            write_table(features / _TRAINED_ON, trained_on)


def copy_slides_behind(features: UPath, copies: Iterable[UPath]) -> None:
    """Let folders of copied bags be checked as their originals are."""
    if (features / _TRAINED_ON).exists():
        for folder in copies:
            write_table(folder / _TRAINED_ON, read_table(features / _TRAINED_ON))


def _slides_behind(study: Study, features: UPath) -> pd.DataFrame | None:
    if (features / _TRAINED_ON).exists():
        return read_table(features / _TRAINED_ON)
    if (features / "weights.json").exists():
        _warn_unchecked(study, f"{features} comes without its {_TRAINED_ON}, so nothing shows whether its encoder")
    return None


def _refuse_seen(study: Study, by_fold: Mapping[int, Mapping[str, pd.DataFrame | None]]) -> None:
    """Each fold has its encoders' names, and the slides that each was trained on."""
    patients: set[str] = set()
    culprit = ""
    for fold, encoders in by_fold.items():
        for name, trained_on in encoders.items():
            if trained_on is not None and len(trained_on):
                test = study.test_rows(fold)
                seen = test.patient[shared_people(test, trained_on)]
                patients, culprit = patients | set(seen), name if len(seen) else culprit
    if patients and not study.config.allow_seen_patients:
        raise InputError(
            f"{culprit} was pretrained on {len(patients)} of the test patients ({some(sorted(patients))}), so test "
            "scores would flatter it. Use the split that it was made with (the same --out), or pretrain anew. If those "
            "are other people with the same IDs, or to go on with marked results, add --allow_seen_patients true."
        )
    if patients:
        log.warning("The encoder has seen %s test patients. The results say so.", len(patients))
    study.seen_test_patients = len(patients)


def pretraining_slides(study: Study, spec: str) -> pd.DataFrame | None:
    """Return what an encoder of ours was trained on. A model folder names nobody, so its original is looked for."""
    identity = identify(spec, study.config.seed)
    if identity.trained_on is not None or identity.name != "wisemae":
        return identity.trained_on
    for listing in (study.out / "encoders").glob("*/slides.csv"):
        if is_finished(listing.parent) and (original := identify(str(listing.parent), 0)).digest == identity.digest:
            return original.trained_on
    _warn_unchecked(study, f"{spec} comes without its slides.csv, so nothing shows whether it")
    return None


def _warn_unchecked(study: Study, opening: str) -> None:
    if not study.encoder_is_unchecked:
        log.warning(
            "%s has seen the test patients. The results say so. "
            "To have it checked, give the folder OUT/encoders/KEY that it came from as --encoder.",
            opening,
        )
    study.encoder_is_unchecked = True
