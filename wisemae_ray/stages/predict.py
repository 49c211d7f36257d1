"""`predict`: a saved model's estimates and heatmaps of new slides, and its scores if they have labels."""

from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from upath import UPath

from wisemae_ray.classifiers.model_folder import ModelFolder, read_model_folder
from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.cohort.barcodes import is_normal_tissue
from wisemae_ray.console import log, some
from wisemae_ray.encoders.identity import hash_file
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.metrics import evaluate, prediction_table
from wisemae_ray.quality.flags import own_flags
from wisemae_ray.quality.table import read_quality
from wisemae_ray.runtime.placement import run_calls
from wisemae_ray.stages.step import Cost, Products, Step, attempt
from wisemae_ray.stages.study import Study
from wisemae_ray.workspace.files import read_table, write_table
from wisemae_ray.workspace.keys import Result, digest

ALGORITHM_VERSION = 4


@dataclass(frozen=True, eq=False)
class PredictStep(Step):
    stage, noun, gives = "predict", "result", "predictions"
    study: Study  # The slides that the model has learnt from are its `train` split, and the others `test`.
    model: ModelFolder
    bags: Mapping[int, BagSet]
    usable: Collection[str]  # The slides that have features in every fold.

    @classmethod
    def plan(cls, study: Study, made: Products) -> dict[int, Self]:
        model = read_model_folder(study.config.model)
        if (study.folds[0], study.config.mil.levels - 1) not in made.features:
            raise InputError(
                f"{model.name} needs features at several magnifications. Give --slides in place of --features."
            )
        levels = {
            fold: [made.features[fold, level] for level in range(study.config.mil.levels)] for fold in study.folds
        }
        failed = made.failed_slides.keys()
        usable = set.intersection(*(set(found[0].files) for found in levels.values())) - failed
        rows = study.splits[study.splits.slide_id.isin(usable)]
        if model.by_patient:  # As in training, a bag is a patient's labelled slides, and holds no normal tissue.
            rank = 2 * rows.label.notna() + ~rows.slide_id.map(is_normal_tissue).astype(bool)
            rows = rows[rank == rank.groupby(rows.patient).transform("max")]
        bags = {
            fold: BagSet(rows=rows[rows.fold == fold], target=model.target, levels=levels[fold]) for fold in study.folds
        }
        bags = {fold: own.by_patient() for fold, own in bags.items()} if model.by_patient else bags
        return {0: cls(study, model, bags, usable)}

    @cached_property
    def first(self) -> BagSet:
        return next(iter(self.bags.values()))

    @cached_property
    def result(self) -> Result:  # type: ignore[override]
        files = (file for pattern in ("*", "encoder*/*") for file in self.model.folder.glob(pattern))
        rows = self.study.splits.drop_duplicates("slide_id")
        decided_by = {
            "version": ALGORITHM_VERSION,
            "model": digest(sorted(hash_file(file) for file in files if file.suffix in (".json", ".safetensors"))),
            "slides": digest(
                [
                    list(rows.slide_id),
                    {case.case_id: [file.fingerprint for file in case.files[0]] for case in self.first},
                ]
            ),
            "labels": digest(
                rows.dropna(subset="label")[["slide_id", "patient", "label", "split"]].to_numpy().tolist()
            ),
        }
        return Result(self.study.out, "predictions", self.model.name, decided_by)

    @property
    def _feature_folders(self) -> list[UPath]:
        features = self.first.levels[0]
        folders = [self.study.out / "features" / features.key, *(file.path.parent for file in features.files.values())]
        return list(dict.fromkeys(folders))

    def is_done(self) -> bool:
        return (self.result.folder / "manifest.csv").exists()

    def expected(self) -> UPath:
        return self.result.folder

    def cost(self) -> Cost:
        return Cost(slides=len(self.first.slide_rows))

    def objection(self) -> str | None:
        return next(filter(None, map(self.study.inputs.problems.get, self.first.slide_rows.slide_id)), None)

    @classmethod
    def run_all(cls, steps: Sequence[Self]) -> list[Any]:
        return [attempt(step._run) for step in steps]

    def _run(self) -> UPath:
        folder = self.result.folder
        if not self.is_done():
            with self.result.working():
                call = partial(_predict, self.model, list(self.bags.values()), folder)
                (found,) = run_calls([call], self.study.config, "Predicting", wants_gpu=False, brief=True)
                if isinstance(found, Exception):
                    raise found
                self._write_tables(found)
        _tell(folder, self.model)
        return folder

    def _write_tables(self, found: pd.DataFrame) -> None:
        folder, rows, target = self.result.folder, self.first.rows.reset_index(drop=True), self.model.target
        estimates = found[target.columns]
        table = pd.concat(
            [rows.slide_id, target.calls(estimates, self.model.cutoff), found[["unfamiliar", "distance"]]], axis=1
        )
        measured = read_quality(self._feature_folders)
        flags = {name: words for name, words in zip(measured.slide_id, own_flags(measured), strict=True) if words}
        table["flags"] = ["; ".join(filter(None, map(flags.get, case.slides))) or None for case in self.first]
        labels = {"label": rows.label} if self.study.splits.label.notna().any() else {}
        write_table(folder / "predictions.csv", table.assign(**labels, target=target.name, patient=rows.patient))
        if (scored := rows.label.notna() & (rows.split == "test")).any():
            evaluate(
                folder,
                prediction_table(self.model.name, 0, rows[scored], target, estimates[scored]),
                target,
                0,
                self.model.cutoff,
            )

        slides, levels = self.study.inputs.cohort.slides, [at for bags in self.bags.values() for at in bags.levels]
        failed = {name: reason for level in levels for name, reason in level.failed.items()}
        reasons = (
            dict.fromkeys(slides.slide_id, "no tissue")
            | flags
            | dict.fromkeys(self.usable, "left out of its patient's bag")
            | dict.fromkeys(self.first.slide_rows.slide_id, "")
            | failed
        )
        manifest = slides[["slide_id"]].assign(
            path=slides.path.map(str),
            status=[
                "failed" if name in failed else "ok" if name in self.usable else "empty" for name in slides.slide_id
            ],
            reason=slides.slide_id.map(reasons),
            enlarged=slides.slide_id.isin(levels[0].enlarged),
        )
        write_table(folder / "manifest.csv", manifest)  # It comes last, and marks the result as finished.


def _predict(
    model: ModelFolder, folds: Sequence[BagSet], folder: UPath, device: str, _threads: int
) -> Generator[float, None, pd.DataFrame]:
    """Return a row for each case, the mean over folds and seeds, and write its ID.png and ID.geojson."""
    from wisemae_ray.classifiers.saved import Ensemble
    from wisemae_ray.reporting.heatmaps import write_geojson, write_heatmap
    from wisemae_ray.workspace.features import Features, read_features
    from wisemae_ray.workspace.thumbnails import read_thumbnail

    def joined(parts: Sequence[Features]) -> Features | None:
        return (
            Features(values=np.concatenate([part.values for part in parts])) if parts[1:] else next(iter(parts), None)
        )

    ensemble, rows = Ensemble(model, device), []
    for by_fold in zip(*folds, strict=True):
        bags = {
            file: read_features(file.path)
            for file in {file for case in by_fold for level in case.files for file in level}
        }
        verdict = ensemble.predict(
            [[joined([bags[file] for file in level]) for level in case.files] for case in by_fold]
        )
        finest = by_fold[0].files[0]
        parts = np.split(verdict.attention, np.cumsum([len(bags[file].values) for file in finest])[:-1])
        for slide_id, file, attention in zip(by_fold[0].slides, finest, parts, strict=True):
            if (bag := bags[file]).coords is not None and bag.size_px:
                write_geojson(
                    folder / f"{slide_id}.geojson", bag.coords - bag.origin_px, bag.size_px, {"attention": attention}
                )
                if folds[0].levels[0].recipe:  # Only our own features come with thumbnails.
                    write_heatmap(
                        folder / f"{slide_id}.png", *read_thumbnail(file.path), bag.coords, bag.size_px, attention
                    )
        rows.append([*verdict.estimates, verdict.distance > 1, verdict.distance])
        yield len(rows) / len(folds[0].rows)
    return pd.DataFrame(rows, columns=[*model.target.columns, "unfamiliar", "distance"])


def _tell(folder: UPath, model: ModelFolder) -> None:
    """Say what the user must know of the result, on a rerun too."""
    manifest, predictions = read_table(folder / "manifest.csv"), read_table(folder / "predictions.csv")
    doubts = {
        "Slides with no tissue that can be used, and so no prediction": manifest.slide_id[manifest.status == "empty"],
        "Slides with quality flags, whose predictions may be wrong": (
            predictions.slide_id + ": " + predictions["flags"].astype("str")
        ).dropna(),
        "Slides whose features are far from all training slides. Do not trust their predictions": (
            predictions.slide_id[predictions.unfamiliar.astype(bool)]
        ),
    }
    for doubt, names in doubts.items():
        if len(names):
            log.warning("%s (%s): %s", doubt, len(names), some(names.tolist()))
    if len(predictions):
        shown = predictions.head(10).drop(columns=["unfamiliar", "distance", "flags", "target", "patient"])
        log.info("%s", shown.to_string(index=False, float_format="{:.3f}".format))
