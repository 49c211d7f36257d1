"""`pretrain`: decide which encoders are needed and on which slides, and train those that are lacking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import psutil
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.console import log, some
from wisemae_ray.encoders.identity import identify
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.job import PretrainJob, check_job, is_finished, training_flops
from wisemae_ray.stages.cluster import connect, uses_cluster
from wisemae_ray.stages.embed import encoder_name
from wisemae_ray.stages.estimates import refuse_days_on_cpu
from wisemae_ray.stages.study import Study
from wisemae_ray.workspace.files import as_path, read_json, read_table, write_json, write_table
from wisemae_ray.workspace.keys import Result, decisive, digest

ALGORITHM_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Material:
    """What an encoder can be trained on."""

    tiles_key: str
    rows: pd.DataFrame  # slide_id, patient, split, content, fingerprint, tiles; sorted by slide_id.
    shards: Mapping[str, UPath]  # By slide_id. Tile images share shards.
    mpp: float | None


@dataclass(frozen=True, kw_only=True)
class EncoderPlan:
    study: Study
    fold: int
    material: Material

    @property
    def recipe(self) -> dict[str, Any]:
        return recipe_of(self.study.config, self.material.tiles_key)

    @property
    def result(self) -> Result:
        rows = self.material.rows
        slides = digest(list(zip(rows.slide_id, rows.fingerprint, strict=True)))
        return Result(
            self.study.out, "encoders", encoder_name(self.recipe["pretrain"]), self.recipe | {"slides": slides}
        )

    @property
    def lineage(self) -> str:
        """What stays the same when only the cohort changes."""
        return digest([self.recipe, self.study.config.split, self.fold])

    @property
    def tiles(self) -> int:
        return int(self.material.rows.tiles.sum())

    def job(self) -> PretrainJob:
        config, rows = self.study.config, self.material.rows
        init = config.pretrain.init

        def shards(slide_ids: pd.Series) -> tuple[UPath, ...]:
            return tuple(dict.fromkeys(self.material.shards[slide_id] for slide_id in slide_ids))

        return PretrainJob(
            settings=replace(config.pretrain, init=init and identify(init, config.seed).spec),
            seed=config.seed,
            shards=shards(rows.slide_id),
            validation_shards=shards(rows.slide_id[rows.split == "val"]),
            folder=self.result.folder,
            tile_px=config.tiles.size,
            mpp=self.material.mpp,
        )


def recipe_of(config: Config, tiles_key: str) -> dict[str, Any]:
    """Return all that decides an encoder, but for its slides."""
    recipe = {
        "version": ALGORITHM_VERSION,
        "tiles": tiles_key,
        "pretrain": decisive(config.pretrain),
        "seed": config.seed,
    }
    if config.pretrain.init:
        recipe["init"] = identify(config.pretrain.init, config.seed).digest
    return recipe


def check_cost(config: Config, tiles: int, encoders: int = 1) -> None:
    """Refuse a pretraining that cannot fit, or that would take days on a CPU that nobody asked for."""
    memory_bytes = None if uses_cluster() else psutil.virtual_memory().total
    check_job(config.pretrain, config.tiles.size, tiles, memory_bytes)
    if config.pretrain.init:
        from wisemae_ray.pretraining.starting_weights import check_start

        check_start(config.pretrain, config.tiles.size)
    flops = encoders * training_flops(config.pretrain, config.tiles.size, tiles)
    refuse_days_on_cpu(config, f"Pretraining ViT-{config.pretrain.model} on about {tiles:,} tiles", flops)


def settle(plan: EncoderPlan, wanted: Sequence[str]) -> EncoderPlan:
    """Make sure that a change to the cohort alone never starts a new pretraining unasked."""
    if plan.material.rows.empty:
        raise InputError(
            "There are no tiles to pretrain on: every slide is empty, has failed, or is a test patient's. "
            + next(iter(plan.study.failed.values()), "Add slides, or look at their previews in the workspace.")
        )
    if (plan.result.folder / "lineage.json").exists() or plan.study.config.pretrain.again:
        return plan
    rows = plan.material.rows
    now = set(zip(rows.slide_id, rows.fingerprint, strict=True))
    for folder in _same_lineage(plan):
        earlier = read_table(folder / "slides.csv")
        earlier = earlier[earlier.fingerprint.notna()]
        before = set(zip(earlier.slide_id, earlier.fingerprint, strict=True))
        is_other_cohort = not (earlier.slide_id.isin(rows.slide_id).any() or earlier.content.isin(rows.content).any())
        if folder.name in wanted or is_other_cohort:
            continue
        changed = sorted({slide_id for slide_id, _ in now ^ before})
        if is_finished(folder):
            raise InputError(
                f"{len(changed)} of the slides to pretrain on are new, changed or gone ({some(changed)}), and all "
                f"else is as it was for {folder}. Either keep that encoder, with --encoder {folder}, or pretrain a "
                "new one, with --pretrain.again true."
            )
        if not before <= now or not plan.study.sources:
            raise InputError(
                f"The pretraining in {folder} is unfinished, and its slides have changed ({some(changed)}). "
                "Restore them to go on with it, or start anew with --pretrain.again true."
            )
        log.warning("Going on with the pretraining in %s, which began without %s", folder, some(changed))
        return replace(plan, material=replace(plan.material, rows=rows[rows.slide_id.isin(earlier.slide_id)]))
    return plan


def _same_lineage(plan: EncoderPlan) -> list[UPath]:
    """Return the encoders that differ from this one in their slides alone, newest first."""
    records = {path.parent: read_json(path) for path in (plan.study.out / "encoders").glob("*/lineage.json")}
    related = [as_path(folder) for folder, record in records.items() if record["lineage"] == plan.lineage]
    return sorted(related, key=lambda folder: records[folder]["generation"], reverse=True)


def train_lacking(plans: Sequence[EncoderPlan]) -> dict[str, Exception]:
    """Train each distinct encoder that is not finished, and return the failures by key."""
    lacking = {plan.result.key: plan for plan in plans if not is_finished(plan.result.folder)}
    if not lacking:
        return {}
    for plan in lacking.values():
        check_cost(plan.study.config, plan.tiles, len(lacking))
    for plan in lacking.values():
        plan.study.keep_splits()
        _freeze(plan)

    config = plans[0].study.config
    connect(config)
    from wisemae_ray.stages.trainers import Pretraining, train_all

    return train_all(
        config,
        [Pretraining(plan.result, plan.job(), plan.tiles) for plan in lacking.values()],
    )


def _freeze(plan: EncoderPlan) -> None:
    """Record what the encoder is trained on, before it is."""
    result, config = plan.result, plan.study.config
    if (result.folder / "lineage.json").exists():
        return
    result.begin()
    seen = plan.material.rows[["slide_id", "patient", "content", "fingerprint"]]
    inherited = identify(config.pretrain.init, config.seed).trained_on if config.pretrain.init else None
    if inherited is not None:  # A continued encoder has also seen its forerunner's patients.
        others = inherited[~inherited.content.isin(seen.content)].assign(fingerprint=None)
        seen = pd.concat([seen, others], ignore_index=True)
    write_table(result.folder / "slides.csv", seen)
    write_json(result.folder / "lineage.json", {"lineage": plan.lineage, "generation": len(_same_lineage(plan))})
