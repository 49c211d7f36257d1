"""`pretrain`: an encoder for each fold, trained on all but its test patients."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import pandas as pd
import psutil
from upath import UPath

from wisemae_ray.cohort.seen import Seen
from wisemae_ray.config.root import Config
from wisemae_ray.console import log, some
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.controls import has_controls
from wisemae_ray.pretraining.job import (
    PretrainJob,
    ProbeSample,
    adapts,
    check_job,
    effective_settings,
    is_finished,
    training_flops,
)
from wisemae_ray.pretraining.schedule import total_steps
from wisemae_ray.runtime.cluster import connect, has_local_gpu, uses_cluster
from wisemae_ray.stages.encoder_refs import EncoderRef, encoder_name, find_encoder
from wisemae_ray.stages.estimates import GPU_FLOPS, cpu_seconds, refuse_days_on_cpu
from wisemae_ray.stages.lineage import is_begun, lineage_of, mark_begun, read_lineages
from wisemae_ray.stages.step import Cost, Products, Step, attempt
from wisemae_ray.stages.study import Study, checked_for_leaks
from wisemae_ray.stages.tile_packing import images_result
from wisemae_ray.stages.tiles import tiles_result
from wisemae_ray.workspace.file_sets import FileSet
from wisemae_ray.workspace.files import read_table, write_table
from wisemae_ray.workspace.keys import Result, decisive, digest

ALGORITHM_VERSION = 1


def _recipe(study: Study, tiles_key: str, lineages: Collection[str]) -> dict[str, Any]:
    """Return all that decides an encoder, but for its slides."""
    config = study.config
    recipe = {
        "version": ALGORITHM_VERSION,
        "tiles": tiles_key,
        "pretrain": decisive(config.pretrain),
        "seed": config.seed,
    }
    if config.pretrain.init:
        start = find_encoder(config.pretrain.init, config.seed, study.out)
        recipe["adapted" if adapts(config.pretrain) else "init"] = start.weights
    # The first release's keys also hold the settings that an objective ignores.
    if lineage_of(config, recipe, study.folds[0]) in lineages:
        return recipe
    return recipe | {"pretrain": decisive(effective_settings(config.pretrain))}


def _expected_flops_per_s(config: Config) -> float:
    """Of one GPU, or of this machine's cores. Planning does not ask a cluster, which is taken to have GPUs."""
    on_gpu = (uses_cluster() or has_local_gpu()) if config.device == "auto" else config.device == "cuda"
    return GPU_FLOPS if on_gpu else 1 / cpu_seconds(1)


def with_kept_encoders(study: Study) -> Study:
    """Under `pretrain.keep`, take the newest encoder that each fold had, whatever its slides were."""
    config = study.config
    if not config.pretrain.keep or study.encoders or config.features:
        return study
    lineages = read_lineages(study.out)
    tiles = tiles_result(config) if study.inputs.transfer or study.inputs.slides else images_result(config)
    recipe, kept = _recipe(study, tiles.key, lineages), {}
    for fold in study.folds:
        if not (newest := next(filter(is_finished, lineages.get(lineage_of(config, recipe, fold), [])), None)):
            return study
        kept[fold] = find_encoder(str(newest), config.seed, study.out)
    seen = {fold: (str(encoder.result), encoder.seen) for fold, encoder in kept.items()}
    return checked_for_leaks(replace(study, encoders=kept), seen)


@dataclass(frozen=True, kw_only=True, eq=False)
class PretrainStep(Step):
    stage, noun, gives = "pretrain", "pretraining", "encoders"
    study: Study
    recipe: Mapping[str, Any]
    lineage: str
    forerunners: Sequence[UPath]  # Of the same lineage, the newest first.
    shards: FileSet
    rows: pd.DataFrame  # slide_id, patient, split, content, fingerprint and tiles.
    left_out: Sequence[str] = ()  # Slides that came after an unfinished pretraining began.
    refusal: str | None = None

    @classmethod
    def plan(cls, study: Study, made: Products) -> dict[int, Self]:
        lineages, steps = read_lineages(study.out), {}
        recipe = _recipe(study, made.tiles[study.folds[0]].key, lineages)
        for fold, shards in made.tiles.items():
            rows = study.pretraining_rows(fold)
            rows = rows[rows.slide_id.isin(shards.files.keys())].sort_values("slide_id")
            files = [shards.files[slide_id] for slide_id in rows.slide_id]
            rows = rows.assign(fingerprint=[file.fingerprint for file in files], tiles=[file.tiles for file in files])
            lineage = lineage_of(study.config, recipe, fold)
            forerunners = lineages.get(lineage, [])
            steps[fold] = cls(
                study=study, recipe=recipe, lineage=lineage, forerunners=forerunners, shards=shards, rows=rows
            )
        return steps

    @cached_property
    def result(self) -> Result:  # type: ignore[override]
        slides = digest(list(zip(self.rows.slide_id, self.rows.fingerprint, strict=True)))
        return Result(self.study.out, "encoders", encoder_name(self.recipe), {**self.recipe, "slides": slides})

    @property
    def tiles(self) -> int:
        return int(self.rows.tiles.sum())

    def settled(self, wanted: Collection[str]) -> Self:
        """Go on with an unfinished forerunner on the same cohort, and object to repeating a finished one."""
        rows = self.rows
        # Until some slide is tiled, nothing says which are empty, and so whether the slides differ.
        if (
            is_begun(self.result.folder)
            or self.study.config.pretrain.again
            or rows.slide_id.isin(self.shards.expected).all()
        ):
            return self
        now = set(zip(rows.slide_id, rows.fingerprint, strict=True))
        for folder in self.forerunners:
            earlier = read_table(folder / "slides.csv", ["slide_id", "content", "fingerprint"]).dropna(
                subset="fingerprint"
            )
            is_same_cohort = earlier.slide_id.isin(rows.slide_id).any() or earlier.content.isin(rows.content).any()
            if folder.name in wanted or not is_same_cohort:
                continue
            before = set(zip(earlier.slide_id, earlier.fingerprint, strict=True))
            changed = sorted({slide_id for slide_id, _ in now ^ before})
            if set(changed) <= self.shards.expected & self.shards.failed.keys():  # They may be read this time.
                return self
            if is_finished(folder):
                keep = f"--encoder {folder} or " if len(self.study.folds) == 1 else ""
                return replace(
                    self,
                    refusal=f"{len(changed)} of the slides to pretrain on are new, changed or gone ({some(changed)}), "
                    f"and all else is as it was for {folder}. Either keep what was trained, with {keep}--pretrain.keep "
                    "true, or pretrain anew, with --pretrain.again true.",
                )
            if not before <= now or self.study.inputs.kind == "images":
                return replace(
                    self,
                    refusal=f"The pretraining in {folder} is unfinished, and its slides have changed "
                    f"({some(changed)}). Restore them to go on with it, or start anew with --pretrain.again true.",
                )
            return replace(self, rows=rows[rows.slide_id.isin(earlier.slide_id)], left_out=changed)
        return self

    def is_done(self) -> bool:
        return is_finished(self.result.folder)

    def expected(self) -> EncoderRef:
        config, folder = self.study.config, self.result.folder
        if self.is_done():
            return find_encoder(str(folder), config.seed, self.study.out, self.result.decided_by)
        return EncoderRef(
            spec=str(folder / "model"),
            name=self.result.name,
            origin=digest(self.result.decided_by),
            weights=None,
            tiles=TileLook.of(config.tiles),
            seen=Seen(),
        )

    def cost(self) -> Cost:
        settings, tile_px, tiles = self.study.config.pretrain, self.study.config.tiles.size, max(self.tiles, 2)
        check_job(settings, tile_px, tiles, memory_bytes=None)
        if settings.init:
            from wisemae_ray.pretraining.starting_weights import check_start

            check_start(settings, tile_px)
        steps, flops = total_steps(settings, tiles), training_flops(settings, tile_px, tiles)
        share = (
            min(1, settings.hours * 3600 * _expected_flops_per_s(self.study.config) / flops) if settings.hours else 1
        )
        return Cost(tiles=tiles, steps=math.ceil(share * steps), flops=share * flops)

    def objection(self) -> str | None:
        if self.rows.empty and not self.shards.expected:
            return (
                "There are no tiles to pretrain on: every slide is empty, has failed, or is a test patient's. "
                + next(iter(self.shards.failed.values()), "Add slides, or look at their previews in the workspace.")
            )
        config, memory_bytes = self.study.config, None if uses_cluster() else psutil.virtual_memory().total
        too_large = attempt(check_job, config.pretrain, config.tiles.size, self.tiles or 2, memory_bytes)
        return self.refusal or (str(too_large) if too_large else None)

    @classmethod
    def run_all(cls, steps: Sequence[Self]) -> list[Any]:
        failures: dict[str, Exception] = {}
        lacking = []
        for step in steps:
            if step.is_done():
                step.result.mend()  # The features' key rests on it.
            elif objection := step.objection():
                failures[step.key] = InputError(objection)
            else:
                lacking.append(step)
        if lacking:
            config, cost = lacking[0].study.config, sum((step.cost() for step in lacking), Cost())
            refuse_days_on_cpu(config, f"`pretrain` on {cost.tiles:,} tiles", cost.flops)
            for step in lacking:
                step._begin()
            connect(config)
            from wisemae_ray.runtime.trainers import Pretraining, train_all

            failures |= train_all(config, [Pretraining(step.result, step._job(), step.tiles) for step in lacking])
        return [failures.get(step.key) or attempt(step.expected) for step in steps]

    def _begin(self) -> None:
        """Record what the encoder is trained on, before it is."""
        study, folder, init = self.study, self.result.folder, self.study.config.pretrain.init
        if self.left_out:
            log.warning("Going on with the pretraining in %s, which began without %s", folder, some(self.left_out))
        # A continued encoder has also seen its forerunner's patients.
        inherited = find_encoder(init, study.config.seed, study.out).seen if init else Seen()
        own = self.rows[["slide_id", "patient", "content", "fingerprint"]]
        slides = pd.concat([own, inherited.slides[~inherited.slides.content.isin(own.content)]], ignore_index=True)
        if not is_begun(folder):
            assert study.records
            study.records.keep_for_encoders()
            self.result.begin()
            write_table(folder / "slides.csv", slides)
            mark_begun(folder, self.lineage)
        replace(inherited, slides=slides).write_for_encoder(folder / "model")

    def _job(self) -> PretrainJob:
        config, rows, init = self.study.config, self.rows, self.study.config.pretrain.init

        def shards(slide_ids: pd.Series) -> tuple[UPath, ...]:
            return tuple(dict.fromkeys(self.shards.files[slide_id].path for slide_id in slide_ids))

        if isinstance(probe := attempt(self._probe), Exception):
            log.warning("Pretraining goes on without its probe, which cannot be set up: %s", probe)
            probe = None
        from_slides = self.study.inputs.transfer or self.study.inputs.slides
        return PretrainJob(
            settings=replace(config.pretrain, init=init and find_encoder(init, config.seed, self.study.out).spec),
            seed=config.seed,
            shards=shards(rows.slide_id),
            validation_shards=shards(rows.slide_id[rows.split == "val"]),
            folder=self.result.folder,
            tile_px=config.tiles.size,
            mpp=config.tiles.mpp if from_slides else None,
            colour=config.tiles.colour if from_slides else "stored",
            probe=probe,
        )

    def _probe(self) -> Callable[[int], ProbeSample] | None:
        """Join the first target's labels to the tiles that are pretrained on, among which is no test patient's."""
        from wisemae_ray.evaluation.labelled_tiles import draw_sample

        study, files = self.study, self.shards.files
        target = next(filter(has_controls, study.targets), None)
        if not (target and study.config.pretrain.probe) or study.inputs.transfer is not None:
            return None
        # Images share a shard, in the order of `files`.
        places = pd.DataFrame(
            [(name, file.path, file.tiles) for name, file in files.items()], columns=["slide_id", "shard", "tiles"]
        )
        places["first_tile"] = places.groupby("shard", sort=False).tiles.cumsum() - places.tiles
        labels = study.rows_of(target).dropna(subset="label").drop_duplicates("slide_id")[["slide_id", "label"]]
        rows = self.rows[["slide_id", "patient", "split"]].merge(labels).merge(places).assign(fold=0)
        rows = rows[rows.split.isin(["train", "val"])]
        return partial(draw_sample, rows, target, study.config.seed) if rows.split.nunique() == 2 else None
