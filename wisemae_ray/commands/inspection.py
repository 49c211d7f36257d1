"""`inspect`: what the inputs hold, and the plan that a run would follow. It writes nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from joblib import cpu_count
from rich.filesize import decimal

from wisemae_ray.commands.summary import cohort_table
from wisemae_ray.commands.sweep import plan_sweep
from wisemae_ray.config.root import Config
from wisemae_ray.console import some
from wisemae_ray.stages import estimates
from wisemae_ray.stages.plan import Plan, make_plan
from wisemae_ray.stages.step import Cost
from wisemae_ray.stages.study import Study, describe_targets, open_studies

_MOST_NAMED = 50
_UNITS = {"slides": "slides", "features": "feature files", "images": "tile images"}


def describe_plan(config: Config) -> str:
    if config.sweep.grid or config.sweep.variants:
        _, plan = plan_sweep(config, writes=False)
        heading = f"Plan for a sweep of {len(plan.expected)} variants"
    else:
        (study,) = open_studies([config], ["probe" if config.tile_folder else "mil"], writes=False)
        plan, heading = make_plan([study if study.targets else replace(study, goals=["export"])]), "Plan"
    study = plan.expected[0].study
    return "\n".join([*_describe_cohort(study), "", f"{heading} in {study.out}", *_describe_steps(plan)])


def _describe_cohort(study: Study) -> Iterator[str]:
    inputs, rows, unit = study.inputs, cohort_table(study), _UNITS[study.inputs.kind]
    yield from (line for cohort in inputs.cohorts for line in cohort.columns)
    yield f"{len(rows):,} {unit} of {rows.patient.nunique():,} patients, {rows.label.notna().sum():,} labelled"
    yield from describe_targets(inputs, study.targets)
    if inputs.files and inputs.files.provenance.dim:
        yield f"The features are from {inputs.files.provenance}"
    if scales := Counter(f"{source.mpp:.2f}" for source in inputs.slides.values() if source.mpp):
        yield "µm per pixel: " + some([f"{mpp} ({count:,})" for mpp, count in scales.most_common()])
    if rows.enlarged.any():
        by_class = rows.stratum[rows.enlarged].value_counts()
        yield "To be enlarged: " + some([f"{label} ({count:,})" for label, count in by_class.items()], _MOST_NAMED)
    if problems := [f"  {slide_id}: {problem}" for slide_id, problem in inputs.problems.items()]:
        yield f"{len(problems):,} {unit} cannot be used:"
        yield from problems[:_MOST_NAMED]
        if len(problems) > _MOST_NAMED:
            yield f"  and {len(problems) - _MOST_NAMED:,} more"
    yield ""
    yield f"Split of {unit}" + (f", in the first of {len(study.folds)} folds" if len(study.folds) > 1 else "")
    counts = pd.crosstab(rows.stratum, rows.split).reindex(columns=["train", "val", "test"], fill_value=0)
    yield counts.rename_axis(index=None, columns=None).to_string()


def _describe_steps(plan: Plan) -> Iterator[str]:
    study = plan.expected[0].study
    for stage in dict.fromkeys(type(planned.step) for planned in plan.steps):
        steps = plan.of(stage)
        costs = [planned.cost for planned in steps if planned.cost]
        counted = f"{len(steps)} {stage.noun}{'s' * (len(steps) > 1)}, {len(steps) - len(costs)} cached"
        yield f"  {stage.stage:<9} {counted}" + (f"; to do: {_describe_cost(sum(costs, Cost()))}" if costs else "")
        for planned in steps[:_MOST_NAMED]:
            yield f"    {'to do' if planned.cost else 'done':<7} {planned.step.result.kind}/{planned.step.result.key}"
        if study.config.device == "auto" and estimates.takes_days_on_cpu(sum(cost.flops for cost in costs)):
            yield "    Without a GPU, a run would stop before this. --config cpu shrinks it, and --device cpu goes on."
    if not study.targets:
        yield f"  {'mil':<9} needs labelled slides"
    if any(planned.cost and planned.cost.slides for planned in plan.steps):
        yield f"Estimates take {estimates.TISSUE_SHARE:.0%} of each slide for tissue, and none to fail or be empty."
    if objection := next((planned.objection for planned in plan.steps if planned.objection), None):
        yield f"A run would stop: {objection}"


def _describe_cost(cost: Cost) -> str:
    def roughly(seconds: float) -> str:
        return "under 0.1" if seconds < 360 else f"{float(f'{seconds / 3600:.2g}'):,.12g}"

    parts = [
        cost.slides and f"{cost.slides:,} slides",
        cost.tiles and f"about {cost.tiles:,} tiles",
        cost.bytes and f"{decimal(int(cost.bytes))} of disk",
        cost.steps and f"about {cost.steps:,} steps",
        cost.trainings and f"{cost.trainings:,} trainings",
        cost.flops
        and f"{roughly(cost.flops / estimates.GPU_FLOPS)} GPU hours on H100s, "
        f"or {roughly(estimates.cpu_seconds(cost.flops))} hours on these {cpu_count()} cores",
    ]
    return ", ".join(map(str, filter(None, parts)))
