"""`finetune`: measure an encoder by training it with a head, beside a model that sees only colour."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.cohort.records import HELD_OUT
from wisemae_ray.cohort.seen import Seen
from wisemae_ray.config.root import Config
from wisemae_ray.console import log, some
from wisemae_ray.encoders.sources import parse_spec
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.errors import InputError
from wisemae_ray.runtime.placement import Call, run_calls
from wisemae_ray.stages.cases import bag_sets
from wisemae_ray.stages.encoder_refs import EncoderRef
from wisemae_ray.stages.step import Cost, Products
from wisemae_ray.stages.study import Study
from wisemae_ray.stages.supervised_step import EncoderTestStep
from wisemae_ray.targets.kinds.classes import Classes
from wisemae_ray.workspace.files import read_table, write_table
from wisemae_ray.workspace.keys import decisive

ALGORITHM_VERSION = 3


class FinetuneStep(EncoderTestStep):
    stage, noun, gives = "finetune", "result", "finetunes"

    @classmethod
    def plan(cls, study: Study, made: Products) -> dict[int, Self]:
        if study.targets[1:] or not all(isinstance(target, Classes) for target in study.targets):
            raise InputError(
                "Fine-tuning mixes the classes of its examples, so it needs one target of classes. Use `mil`."
            )
        if not study.config.split.ratios[1]:
            raise InputError("Fine-tuning chooses its epoch on validation patients. Give them a share in split.ratios.")
        return {0: cls(study, bag_sets(study, made.samples or made.features, made.encoders, "slide"), made.encoders)}

    def name_and_settings(self) -> tuple[str, dict[str, Any]]:
        unused = ("tiles_per_slide", "bag_size") if self.config.tile_folder else ()
        settings = {name: value for name, value in decisive(self.config.finetune).items() if name not in unused}
        return self.encoder_key({"version": ALGORITHM_VERSION, "finetune": settings})

    def cost(self) -> Cost:
        runs = self._lacking_runs()
        tiles = sum(case.tiles for fold, _, _ in runs for case in self.bags[fold])
        # A step back costs twice a step forward.
        flops = 3 * self.config.finetune.epochs * tiles * next(iter(self.encoders.values())).tile_flops()
        return Cost(trainings=len(runs), tiles=tiles, flops=flops)

    def calls(self) -> list[Call]:
        return [
            partial(_finetune, self.config, self.bags[fold], self.encoders[fold], self._seen(fold), seed, folder)
            for fold, seed, folder in self._lacking_runs()
        ]

    @classmethod
    def run_calls(cls, calls: list[Call], steps: Sequence[Self]) -> list[Any]:
        return run_calls(calls, steps[0].config, "Fine-tuning", wants_gpu=True, brief=False)

    def finish(self, returned: list[Any]) -> None:
        def joined(name: str) -> pd.DataFrame:
            return pd.concat([read_table(folder / name) for _, _, folder in self._runs()], ignore_index=True)

        write_table(self.result.folder / "history.csv", joined("history.csv"))
        self.write_result([joined("predictions.csv")], ["finetune"])
        if kept := [str(folder) for _, _, folder in self._runs() if (folder / "model").exists()]:
            log.info("Fine-tuned weights, for --encoder: %s", some(kept, 1))

    def _seen(self, fold: int) -> Seen:
        """The patients who trained the weights or chose their epoch, and those whom the encoder had seen before."""
        rows = self.bags[fold].rows
        own = self.study.inputs.with_contents(rows.loc[~rows.split.isin(HELD_OUT), ["slide_id", "patient"]])
        return Seen(own) | self.encoders[fold].seen

    def _runs(self) -> list[tuple[int, int, UPath]]:
        """Return each run's fold, seed and folder."""
        seeds = range(self.config.seed, self.config.seed + self.config.finetune.seeds)
        return [
            (fold, seed, self.result.folder / f"runs/fold{fold}-seed{seed}")
            for fold in self.study.folds
            for seed in seeds
        ]

    def _lacking_runs(self) -> list[tuple[int, int, UPath]]:
        return [run for run in self._runs() if not (run[2] / "predictions.csv").exists()]


def _finetune(
    config: Config, bags: BagSet, encoder: EncoderRef, seen: Seen, seed: int, folder: UPath, device: str, threads: int
) -> Iterator[float]:
    from wisemae_ray.encoders.backbone import load_backbone
    from wisemae_ray.evaluation.finetuning.inputs import load_images, load_samples
    from wisemae_ray.evaluation.finetuning.loop import finetune
    from wisemae_ray.evaluation.finetuning.saving import save_finetuned
    from wisemae_ray.evaluation.probe import probe

    backbone = load_backbone(encoder.spec, config.seed)
    load = partial(load_images, threads=threads) if config.tile_folder else load_samples
    store, colours = load({case.case_id: case.files[0][0].path for case in bags}, backbone.tile_px)
    checkpoint = folder / "checkpoint.safetensors"
    run = yield from finetune(
        backbone, store, bags.rows, bags.target, config.finetune, checkpoint, seed=seed, device=device, threads=threads
    )
    control = [probe("colour", colours, bags.rows, bags.target, seed)] if seed == config.seed else []
    if parse_spec(encoder.spec)[0] == "function":
        log.warning("The fine-tuned weights are not kept, since only your function can build this encoder.")
    else:
        tiles = encoder.tiles if config.tile_folder else TileLook.of(config.tiles)
        save_finetuned(run.model, bags.target, seen, tiles, folder)
    write_table(folder / "history.csv", run.history.assign(fold=bags.rows.fold.iloc[0], seed=seed))
    write_table(folder / "predictions.csv", pd.concat([run.predictions, *control]))
    checkpoint.unlink(missing_ok=True)
