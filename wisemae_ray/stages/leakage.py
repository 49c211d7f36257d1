"""Refuse an encoder that has seen a study's test patients."""

import pandas as pd

from wisemae_ray.cohort.overlap import shared_people
from wisemae_ray.console import log, some
from wisemae_ray.encoders.identity import identify
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.job import is_finished
from wisemae_ray.stages.study import Study
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.keys import read_settings


def check_unseen(study: Study, encoders: dict[int, str]) -> None:
    """`encoders` are by fold: those that the study will use, or start from."""
    patients: set[str] = set()
    culprit = ""
    for fold, spec in encoders.items():
        if (trained_on := pretraining_slides(study, spec)) is not None:
            test = study.test_rows(fold)
            seen = test.patient[shared_people(test, trained_on)]
            patients, culprit = patients | set(seen), spec if len(seen) else culprit
    if patients and not study.config.allow_seen_patients:
        raise InputError(
            f"{culprit} was pretrained on {len(patients)} of the test patients ({some(sorted(patients))}), so test "
            "scores would flatter it. Use the split that it was made with (the same --out), or pretrain anew. If those "
            "are other people with the same IDs, or to go on with marked results, add --allow_seen_patients true."
        )
    if patients:
        log.warning("The encoder has seen %s test patients. The results say so.", len(patients))
    study.seen_test_patients = len(patients)


def supplied_encoder(study: Study) -> str | None:
    """Return the encoder that a study uses or starts from, also behind features that a workspace made."""
    config = study.config
    if not config.features:
        return config.encoder or config.pretrain.init
    folder = as_path(config.features)
    if not (folder / "weights.json").exists():
        return None
    origin = read_settings(folder)["settings"]["encoder"]
    return next(map(str, filter(is_finished, folder.parent.parent.glob(f"encoders/*-{origin}"))), None)


def pretraining_slides(study: Study, spec: str) -> pd.DataFrame | None:
    """Return what an encoder of ours was trained on. A model folder names nobody, so its original is looked for."""
    identity = identify(spec, study.config.seed)
    if identity.trained_on is not None or identity.name != "wisemae":
        return identity.trained_on
    for listing in (study.out / "encoders").glob("*/slides.csv"):
        if is_finished(listing.parent) and (original := identify(str(listing.parent), 0)).digest == identity.digest:
            return original.trained_on
    if not study.encoder_is_unchecked:
        log.warning(
            "%s comes without its slides.csv, so nothing shows whether it has seen the test patients. The results "
            "say so. To have it checked, give the folder OUT/encoders/KEY that holds both.",
            spec,
        )
    study.encoder_is_unchecked = True
    return None
