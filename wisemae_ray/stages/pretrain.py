"""`pretrain`: decide which encoders are needed and on which slides, and train those that are lacking."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import psutil
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.encoders.identity import identify
from wisemae_ray.pretraining.job import PretrainJob, check_job, is_finished, training_flops
from wisemae_ray.runtime.cluster import connect, uses_cluster
from wisemae_ray.stages.embed import encoder_name
from wisemae_ray.stages.estimates import refuse_days_on_cpu
from wisemae_ray.stages.study import Study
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

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return recipe_of(self.study.config, self.material.tiles_key)

    @cached_property
    def result(self) -> Result:
        rows = self.material.rows
        slides = digest(list(zip(rows.slide_id, rows.fingerprint, strict=True)))
        return Result(
            self.study.out, "encoders", encoder_name(self.recipe["pretrain"]), self.recipe | {"slides": slides}
        )

    @property
    def lineage(self) -> str:
        return lineage_of(self.study.config, self.material.tiles_key, self.fold)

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


def lineage_of(config: Config, tiles_key: str, fold: int) -> str:
    """Return what stays the same when only the cohort changes."""
    return digest([recipe_of(config, tiles_key), config.split, fold, bool(config.pretrain.slides)])


def check_cost(config: Config, tiles: int, encoders: int = 1) -> None:
    """Refuse a pretraining that cannot fit, or that would take days on a CPU that nobody asked for."""
    memory_bytes = None if uses_cluster() else psutil.virtual_memory().total
    check_job(config.pretrain, config.tiles.size, tiles, memory_bytes)
    if config.pretrain.init:
        from wisemae_ray.pretraining.starting_weights import check_start

        check_start(config.pretrain, config.tiles.size)
    flops = encoders * training_flops(config.pretrain, config.tiles.size, tiles)
    refuse_days_on_cpu(config, f"Pretraining ViT-{config.pretrain.model} on about {tiles:,} tiles", flops)


def train_lacking(plans: Sequence[EncoderPlan], freeze: Callable[[EncoderPlan], None]) -> dict[str, Exception]:
    """Train each distinct encoder that is not finished, and return the failures by key."""
    lacking = {plan.result.key: plan for plan in plans if not is_finished(plan.result.folder)}
    for plan in plans:
        if plan.result.key not in lacking:
            plan.result.mend()  # The features' key rests on it.
    if not lacking:
        return {}
    for plan in lacking.values():
        check_cost(plan.study.config, plan.tiles, len(lacking))
    for plan in lacking.values():
        freeze(plan)

    config = plans[0].study.config
    connect(config)
    from wisemae_ray.runtime.trainers import Pretraining, train_all

    return train_all(
        config,
        [Pretraining(plan.result, plan.job(), plan.tiles) for plan in lacking.values()],
    )
