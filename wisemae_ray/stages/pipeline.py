"""The upstream layers: tiles, then encoders, then features.

Each takes all the studies of a command, since a run is a sweep of one. What they share is made
once, and a layer ends before the next begins, so none can wait for another's workers.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from wisemae_ray.console import log
from wisemae_ray.runtime.slide_pool import process_slides
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.embed import embed_slides
from wisemae_ray.stages.estimates import selected_tiles
from wisemae_ray.stages.leakage import check_unseen, record_slides_behind
from wisemae_ray.stages.lineage import Lineages
from wisemae_ray.stages.pretrain import EncoderPlan, Material, check_cost, lineage_of, train_lacking
from wisemae_ray.stages.study import Study, each
from wisemae_ray.stages.tile_packing import images_result, pack_tiles
from wisemae_ray.stages.tiles import tiles_job, tiles_result
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.ledger import SlideRecord
from wisemae_ray.workspace.tile_sets import shard_path


def prepare_tiles(study: Study, sources: Mapping[str, SlideSource], for_pretraining: bool) -> dict[str, SlideRecord]:
    def before_work(pending: Sequence[SlideSource]) -> None:
        if for_pretraining:
            allowed = study.pretraining_rows(study.folds[0]).slide_id
            expected = sum(selected_tiles(sources[slide_id], study.config) for slide_id in allowed)
            # With an encoder at hand, the new slides may need no pretraining at all.
            if expected and len(pending) == sum(not source.problem for source in sources.values()):
                check_cost(study.config, expected, len(study.folds))

    records = process_slides(tiles_job(study.config, sources), before_work)
    study.note_outcomes(records.values())
    _count_enlarged(study, records)
    return records


def prepare_encoders(studies: Sequence[Study]) -> None:
    """Give each fold of each study its encoder: the user's, or one pretrained without its test patients."""
    for study in studies:
        if study.config.encoder:
            study.encoders = dict.fromkeys(study.folds, study.config.encoder)
    lacking = [study for study in studies if study.pretrains and not study.encoders]
    if not lacking:
        return
    lineages = Lineages(lacking[0].out)
    tiled: dict[str, dict[str, SlideRecord]] = {}
    plans: dict[Study, list[EncoderPlan]] = {}

    def plan(study: Study) -> None:
        if study.config.pretrain.keep and keep_earlier_encoders(study, lineages):
            return
        if study.packs_images:
            plans[study] = [
                EncoderPlan(study=study, fold=fold, material=pack_tiles(study, fold)) for fold in study.folds
            ]
            return
        shared = repr((tiles_result(study.config).key, study.config.tiles, id(study.pretraining_sources)))
        if shared not in tiled:
            tiled[shared] = prepare_tiles(study, study.pretraining_sources, for_pretraining=True)
        study.note_outcomes(tiled[shared].values())
        plans[study] = plans_from_tiles(study, tiled[shared])

    each(lacking, plan)
    wanted = {plan.result.key for of_study in plans.values() for plan in of_study}
    each(plans, lambda study: plans.update({study: [lineages.settle(plan, wanted) for plan in plans[study]]}))
    settled = [plan for study, of_study in plans.items() if not study.error for plan in of_study]
    failures = train_lacking(settled, lineages.freeze)

    def adopt(study: Study) -> None:
        for plan in plans[study]:
            if plan.result.key in failures:
                raise failures[plan.result.key]
            study.encoders[plan.fold] = str(plan.result.folder)

    each(plans, adopt)


def keep_earlier_encoders(study: Study, lineages: Lineages) -> bool:
    """Take the newest encoder that each fold had, whatever its slides were. Return false if one has none."""
    tiles = (images_result if study.packs_images else tiles_result)(study.config)
    folders = {fold: lineages.newest_finished(lineage_of(study.config, tiles.key, fold)) for fold in study.folds}
    if None in folders.values():
        return False
    study.encoders = {fold: str(folder) for fold, folder in folders.items()}
    check_unseen(study, study.encoders)
    return True


def plans_from_tiles(study: Study, records: Mapping[str, SlideRecord]) -> list[EncoderPlan]:
    tiles = tiles_result(study.config)
    usable = {slide_id: record for slide_id, record in records.items() if record.status == "ok"}
    shards = {slide_id: shard_path(tiles.folder, slide_id) for slide_id in usable}
    plans = []
    for fold in study.folds:
        rows = study.pretraining_rows(fold)
        rows = rows[rows.slide_id.isin(usable.keys())].sort_values("slide_id")
        rows = rows.assign(
            content=[study.pretraining_sources[slide_id].content for slide_id in rows.slide_id],
            fingerprint=[usable[slide_id].fingerprint for slide_id in rows.slide_id],
            tiles=[usable[slide_id].tiles for slide_id in rows.slide_id],
        )
        material = Material(tiles_key=tiles.key, rows=rows, shards=shards, mpp=study.config.tiles.mpp)
        plans.append(EncoderPlan(study=study, fold=fold, material=material))
    return plans


def prepare_features(studies: Sequence[Study], for_classifiers: bool = False) -> None:
    """Give each fold of each study its bags, and for classifiers also the coarser levels that they ask for."""
    prepare_encoders(studies)

    made: dict[str, tuple[FeatureSet, dict[str, SlideRecord]]] = {}

    def level(study: Study, spec: str, coarser: int) -> FeatureSet:
        config = study.config
        shared = repr((spec, coarser, config.tiles, config.embed, config.seed, id(study.sources)))
        if shared not in made:
            made[shared] = embed_slides(config, study.sources, spec, coarser)
            record_slides_behind(study, spec, study.out / "features" / made[shared][0].key)
            if coarser == 1 and not study.pretrains:
                _count_enlarged(study, made[shared][1])
        features, records = made[shared]
        study.note_outcomes(records.values())
        return features

    def embed(study: Study) -> None:
        if study.config.features:
            study.features = {fold: [supplied_features(study)] for fold in study.folds}
        for fold, spec in study.encoders.items():
            levels = study.config.mil.levels if for_classifiers else 1
            study.features[fold] = [level(study, spec, 2**step) for step in range(levels)]

    each(studies, embed)


def supplied_features(study: Study) -> FeatureSet:
    return FeatureSet(
        key="supplied",
        files=study.cohort.paths,
        fingerprints=study.contents,
        encoder=None,
        tiles=None,
        embed=None,
    )


def _count_enlarged(study: Study, records: Mapping[str, SlideRecord]) -> None:
    """Say how enlarged slides fall among the classes, since a model can learn the blur."""
    enlarged = {slide_id for slide_id, record in records.items() if record.outcome and record.outcome.enlarged}
    if enlarged:
        rows = study.cohort.slides
        labels = rows.label.fillna("unlabelled")
        totals, counts = Counter(labels), Counter(labels[rows.slide_id.isin(enlarged)])
        by_class = ", ".join(f"{label} {counts[label]} of {totals[label]}" for label in sorted(totals))
        log.warning("%s slides are coarser than tiles.mpp and were enlarged: %s", len(enlarged), by_class)
