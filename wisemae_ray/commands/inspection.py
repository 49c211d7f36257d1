"""`inspect`: what the inputs hold, what is cached, and what the rest would cost. It writes nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import pandas as pd
from joblib import cpu_count
from rich.filesize import decimal

from wisemae_ray.commands.preflight import check_studies
from wisemae_ray.commands.summary import cohort_table
from wisemae_ray.config.root import Config
from wisemae_ray.config.variants import expand
from wisemae_ray.console import some
from wisemae_ray.pretraining.job import is_finished, training_flops
from wisemae_ray.pretraining.schedule import total_steps
from wisemae_ray.runtime.slide_pool import check_resolution
from wisemae_ray.stages import estimates
from wisemae_ray.stages.embed import bag_settings, embed_job
from wisemae_ray.stages.lineage import Lineages
from wisemae_ray.stages.pipeline import keep_earlier_encoders, plans_from_tiles
from wisemae_ray.stages.pretrain import recipe_of
from wisemae_ray.stages.study import Study, open_studies
from wisemae_ray.stages.tiles import tiles_job
from wisemae_ray.workspace.keys import digest

_MOST_NAMED = 50


@dataclass(frozen=True, kw_only=True)
class _Work:
    """One distinct result of a stage."""

    slides_left: int = 0
    tiles_left: int = 0
    bytes_left: float = 0
    steps_left: int = 0
    flops_left: float = 0

    @property
    def is_cached(self) -> bool:
        return not (self.slides_left or self.steps_left)


@dataclass
class _Plan:
    """Results by their identity, so that what variants share is counted once."""

    tiles: dict[str, _Work] = field(default_factory=dict)
    encoders: dict[str, _Work] = field(default_factory=dict)
    features: dict[str, _Work] = field(default_factory=dict)
    earlier_encoders: set[str] = field(default_factory=set)  # Made with these settings, from other slides.


def describe_plan(config: Config) -> str:
    is_sweep = config.sweep.grid or config.sweep.variants
    studies = open_studies([variant.config for variant in expand(config)] if is_sweep else [config], writes=False)
    plan = _Plan()
    judged_by = config.sweep.score_by if is_sweep else ["probe" if config.tile_folder else "mil"]
    check_studies(studies, judged_by if studies[0].splits.label.notna().any() else [])
    lineages = Lineages(studies[0].out)
    for study in studies:
        if study.pretrains:
            check_resolution(study.config, study.pretraining_sources)
        _add_work(plan, study, lineages)
    heading = f"Plan for a sweep of {len(studies)} variants" if is_sweep else "Plan"
    return "\n".join(
        [*_describe_cohort(studies[0]), "", f"{heading} in {studies[0].out}", *_describe_work(plan, studies)]
    )


def _describe_cohort(study: Study) -> Iterator[str]:
    rows = cohort_table(study)
    unit = "slides" if study.sources else "tile images" if study.config.tile_folder else "feature files"
    yield f"{len(rows):,} {unit} of {rows.patient.nunique():,} patients, {rows.label.notna().sum():,} labelled"
    scales = Counter(f"{source.mpp:.2f}" for source in study.sources.values() if source.mpp)
    if scales:
        yield "µm per pixel: " + some([f"{mpp} ({count:,})" for mpp, count in scales.most_common()])
    if rows.enlarged.any():
        by_class = rows.label[rows.enlarged].fillna("unlabelled").value_counts()
        yield "To be enlarged: " + some([f"{label} ({count:,})" for label, count in by_class.items()], _MOST_NAMED)
    if problems := [f"  {source.slide_id}: {source.problem}" for source in study.sources.values() if source.problem]:
        yield f"{len(problems):,} slides cannot be used:"
        yield from problems[:_MOST_NAMED]
        if len(problems) > _MOST_NAMED:
            yield f"  and {len(problems) - _MOST_NAMED:,} more"
    yield ""
    yield f"Split of {unit}" + (f", in the first of {len(study.folds)} folds" if len(study.folds) > 1 else "")
    counts = pd.crosstab(rows.label.fillna("(unlabelled)"), rows.split)
    yield (
        counts.reindex(columns=["train", "val", "test"], fill_value=0).rename_axis(index=None, columns=None).to_string()
    )


def _add_work(plan: _Plan, study: Study, lineages: Lineages) -> None:
    config = study.config
    is_kept = study.pretrains and config.pretrain.keep and keep_earlier_encoders(study, lineages)
    encoders = dict.fromkeys(study.folds, config.encoder) if config.encoder else dict(study.encoders)
    origins = dict(encoders)
    if study.pretrains and not is_kept:
        job = tiles_job(config, study.pretraining_sources)
        done = job.finished()
        tiles = {
            slide_id: done[slide_id].tiles if slide_id in done else estimates.selected_tiles(source, config)
            for slide_id, source in job.sources.items()
        }
        left = [slide_id for slide_id, source in job.sources.items() if slide_id not in done and not source.problem]
        if job.sources:
            count = sum(tiles[slide_id] for slide_id in left)
            size = count * config.tiles.size**2 * estimates.SHARD_BYTES_PER_PIXEL
            plan.tiles[digest([job.result.key, list(job.sources)])] = _Work(
                slides_left=len(left), tiles_left=count, bytes_left=size
            )
        for encoder in plans_from_tiles(study, done):
            slide_ids = study.pretraining_rows(encoder.fold).slide_id.tolist()
            origins[encoder.fold] = digest([recipe_of(config, job.result.key), slide_ids])
            count = max(1, sum(tiles.get(slide_id, 1) for slide_id in slide_ids))
            work = _Work(
                tiles_left=count,
                steps_left=total_steps(config.pretrain, count),
                flops_left=training_flops(config.pretrain, config.tiles.size, count),
            )
            if not set(left) & set(slide_ids) and is_finished(encoder.result.folder):
                encoders[encoder.fold], work = str(encoder.result.folder), _Work()
            elif not config.pretrain.again and (earlier := lineages.newest_finished(encoder.lineage)):
                plan.earlier_encoders.add(str(earlier))
            plan.encoders[origins[encoder.fold]] = work

    for fold, step in product(study.folds if study.sources else (), range(config.mil.levels)):
        finished = embed_job(config, study.sources, encoders[fold], 2**step).finished() if fold in encoders else {}
        lacking = [source for name, source in study.sources.items() if name not in finished and not source.problem]
        count = sum(estimates.bag_tiles(source, config) for source in lacking) // 4**step
        identity = digest([origins[fold], step, config.embed, bag_settings(config), list(study.sources)])
        plan.features[identity] = _Work(slides_left=len(lacking), tiles_left=count)


def _roughly(value: float) -> str:
    return "under 0.1" if value < 0.1 else f"{float(f'{value:.2g}'):,.12g}"


def _describe_work(plan: _Plan, studies: Sequence[Study]) -> Iterator[str]:
    def total(works: dict[str, _Work], name: str) -> float:
        return float(sum(getattr(work, name) for work in works.values()))

    def line(stage: str, works: dict[str, _Work], noun: str, cost: str) -> str:
        cached = sum(work.is_cached for work in works.values())
        if not works:
            return f"  {stage:<9} not needed"
        counted = f"{len(works)} {noun}{'s' if len(works) > 1 else ''}, {cached} cached"
        return f"  {stage:<9} {counted}" + ("" if cached == len(works) else f"; to do: {cost}")

    def slides(works: dict[str, _Work]) -> str:
        return f"{total(works, 'slides_left'):,.0f} slides, about {total(works, 'tiles_left'):,.0f} tiles"

    flops = total(plan.encoders, "flops_left")
    yield line(
        "tiles",
        plan.tiles,
        "tile set",
        f"{slides(plan.tiles)}, {decimal(int(total(plan.tiles, 'bytes_left')))} of disk",
    )
    yield line(
        "pretrain",
        plan.encoders,
        "pretraining",
        f"about {total(plan.encoders, 'steps_left'):,.0f} steps: {_roughly(flops / estimates.GPU_FLOPS / 3600)} "
        f"GPU hours on H100s, or {_roughly(estimates.cpu_seconds(flops) / 3600)} hours on these {cpu_count()} cores",
    )
    if plan.earlier_encoders:
        yield (
            f"  {'':<9} Only the slides differ from those of {some(sorted(plan.earlier_encoders), 2)}. If this is the "
            "same cohort, a run will ask for --pretrain.keep true or --pretrain.again true."
        )
    yield line("embed", plan.features, "feature set", slides(plan.features))
    labelled = [study for study in studies if study.splits.label.notna().any() and not study.config.tile_folder]
    trials = sum(len(study.config.mil.models) * study.config.mil.seeds * len(study.folds) for study in labelled)
    yield f"  {'mil':<9} " + (f"{trials:,} classifiers (models × folds × seeds)" if trials else "needs labelled slides")
    yield f"Estimates take {estimates.TISSUE_SHARE:.0%} of each slide for tissue."
