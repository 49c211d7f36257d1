"""The upstream layers: tiles, then encoders, then features.

Each takes all the studies of a command, since a run is a sweep of one. What they share is made
once, and a layer ends before the next begins, so none can wait for another's workers.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from wisemae_ray.console import log, some
from wisemae_ray.encoders.identity import identify
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.job import is_finished
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.embed import embed_slides
from wisemae_ray.stages.estimates import selected_tiles
from wisemae_ray.stages.pretrain import EncoderPlan, Material, check_cost, settle, train_lacking
from wisemae_ray.stages.slide_pool import process_slides
from wisemae_ray.stages.study import Study, each
from wisemae_ray.stages.tile_packing import pack_tiles
from wisemae_ray.stages.tiles import shard_path, tiles_job, tiles_result
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.ledger import SlideRecord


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
    each(studies, check_supplied_encoder)
    plans: dict[Study, list[EncoderPlan]] = {}

    def plan(study: Study) -> None:
        if study.pretrains and not study.encoders:
            plans[study] = plan_encoders(study)

    each(studies, plan)
    wanted = [plan.result.key for of_study in plans.values() for plan in of_study]
    each(plans, lambda study: plans.update({study: [settle(plan, wanted) for plan in plans[study]]}))
    failures = train_lacking([plan for study, of_study in plans.items() if not study.error for plan in of_study])

    def adopt(study: Study) -> None:
        for plan in plans[study]:
            if plan.result.key in failures:
                raise failures[plan.result.key]
            if not is_finished(plan.result.folder):
                raise RuntimeError(f"Pretraining ended without a model in {plan.result.folder}.")
            study.encoders[plan.fold] = str(plan.result.folder)

    each(plans, adopt)


def plan_encoders(study: Study) -> list[EncoderPlan]:
    if study.config.tile_folder and study.transfer_sources is None:
        return [EncoderPlan(study=study, fold=fold, material=pack_tiles(study, fold)) for fold in study.folds]
    return plans_from_tiles(study, prepare_tiles(study, study.pretraining_sources, for_pretraining=True))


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

    def embed(study: Study) -> None:
        levels = study.config.mil.levels if for_classifiers else 1
        if study.config.features:
            study.features = {fold: [supplied_features(study)] for fold in study.folds}
            return
        made: dict[str, list[FeatureSet]] = {}
        for fold, spec in study.encoders.items():
            if spec not in made:
                made[spec] = [_embed(study, spec, coarser=2**level) for level in range(levels)]
            study.features[fold] = made[spec]

    each(studies, embed)


def supplied_features(study: Study) -> FeatureSet:
    rows = study.cohort.slides
    return FeatureSet(
        key="supplied",
        files=dict(zip(rows.slide_id, rows.path, strict=True)),
        fingerprints=study.contents,
        encoder=None,
        tiles=None,
        embed=None,
    )


def _embed(study: Study, spec: str, coarser: int) -> FeatureSet:
    features, records = embed_slides(study.config, study.sources, spec, coarser)
    study.note_outcomes(records.values())
    if coarser == 1 and not study.pretrains:
        _count_enlarged(study, records)
    return features


def check_supplied_encoder(study: Study) -> None:
    """Refuse an encoder of ours that was pretrained on this study's test patients, also as a starting point."""
    config = study.config
    if config.encoder:
        study.encoders = dict.fromkeys(study.folds, config.encoder)
    spec = config.pretrain.init if study.pretrains else config.encoder
    trained_on = identify(spec, config.seed).trained_on if spec else None
    if trained_on is None:
        return
    test = study.splits[study.splits.split == "test"]
    test = test.assign(content=test.slide_id.map(study.contents))
    is_seen = pd.Series(False, index=test.index)
    for column in trained_on.columns.intersection(["slide_id", "patient", "content"]):
        is_seen |= test[column].isin(trained_on[column])
    patients = sorted(set(test.patient[is_seen]))
    if patients and not config.allow_seen_patients:
        raise InputError(
            f"{spec} was pretrained on {len(patients)} of the test patients ({some(patients)}), so test scores would "
            "flatter it. Use the split that it was made with (the same --out), or pretrain anew. If those are other "
            "people with the same IDs, or to go on with marked results, add --allow_seen_patients true."
        )
    if patients and not study.seen_test_patients:
        log.warning("The encoder has seen %s test patients. The results say so.", len(patients))
    study.seen_test_patients = len(patients)


def _count_enlarged(study: Study, records: Mapping[str, SlideRecord]) -> None:
    """Say how enlarged slides fall among the classes, since a model can learn the blur."""
    enlarged = {slide_id for slide_id, record in records.items() if record.outcome and record.outcome.enlarged}
    if enlarged:
        rows = study.cohort.slides
        labels = rows.label.fillna("unlabelled")
        totals, counts = Counter(labels), Counter(labels[rows.slide_id.isin(enlarged)])
        by_class = ", ".join(f"{label} {counts[label]} of {totals[label]}" for label in sorted(totals))
        log.warning("%s slides are coarser than tiles.mpp and were enlarged: %s", len(enlarged), by_class)
