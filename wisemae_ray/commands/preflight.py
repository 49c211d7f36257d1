"""Checks that come before any long work, so that a mistake in a late stage or variant costs nothing."""

from collections.abc import Sequence

from wisemae_ray.cohort.splits import check_trainable
from wisemae_ray.encoders.identity import check_encoder, identify
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.job import check_job
from wisemae_ray.stages.embed import embed_job
from wisemae_ray.stages.leakage import check_supplied
from wisemae_ray.stages.study import Study
from wisemae_ray.stages.tiles import tiles_job


def check_studies(studies: Sequence[Study], judged_by: Sequence[str]) -> None:
    loadable: set[str] = set()
    for study in studies:
        config = study.config
        for how in judged_by:
            _check_judgeable(study, how)
        if study.pretrains:
            # The real number of tiles is checked once it is known.
            check_job(config.pretrain, config.tiles.size, tiles=2, memory_bytes=None)
        check_supplied(study)
        if config.encoder and config.encoder not in loadable and _is_untried_name(study, config.encoder):
            check_encoder(config.encoder)
            loadable.add(config.encoder)
    _check_one_version_of_each_slide(studies)


def _check_judgeable(study: Study, how: str) -> None:
    config = study.config
    if how == "mil" and config.tile_folder:
        raise InputError("Slide classifiers need slides, not --tile_folder. Judge tiles with `probe` or `finetune`.")
    if how == "mil" and config.features and config.mil.levels > 1:
        raise InputError("hagmil needs features at three magnifications. Give --slides in place of --features.")
    if how == "finetune" and config.features:
        raise InputError("Fine-tuning needs pixels, and --features has none. Give --slides or --tile_folder.")
    check_trainable(study.splits)


def _is_untried_name(study: Study, spec: str) -> bool:
    """Loading an encoder takes seconds, which a rerun is spared."""
    if not study.sources or identify(spec, study.config.seed).name == "wisemae":
        return False
    return not (embed_job(study.config, study.sources, spec).result.folder / "weights.json").exists()


def _check_one_version_of_each_slide(studies: Sequence[Study]) -> None:
    """Results hold one file for each slide ID, so variants that read a slide differently would overwrite each other."""
    distinct = {
        (id(sources), study.config.tiles.include_areas, study.config.tiles.exclude_areas): (study, sources)
        for study in studies
        for sources in (study.sources, study.transfer_sources)
        if sources
    }
    if len(studies) == 1 or len(distinct) == 1:
        return
    versions: dict[tuple[bool, str], str] = {}
    for study, sources in distinct.values():
        for slide_id, fingerprint in tiles_job(study.config, sources).fingerprints().items():
            if versions.setdefault((sources is study.sources, slide_id), fingerprint) != fingerprint:
                raise InputError(
                    f"The variants differ in what the slide {slide_id} is: its file, its resolution or its areas. "
                    "Embed each version in a workspace of its own, and compare them as variants with `features`."
                )
