"""What `probe` and `finetune` share: an encoder set against a study's labelled slides or tile images."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import pandas as pd
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.encoders.identity import identify, tile_flops
from wisemae_ray.evaluation.metrics import SPLIT_COLUMNS
from wisemae_ray.runtime.placement import Call
from wisemae_ray.stages.estimates import refuse_days_on_cpu
from wisemae_ray.stages.study import Study, each
from wisemae_ray.workspace.keys import Result, digest


@dataclass(frozen=True, kw_only=True)
class FoldInputs:
    rows: pd.DataFrame  # This fold of the splits table.
    files: Mapping[str, UPath]  # Each row's image, feature file or sample.
    encoder: str | None


@dataclass(frozen=True, kw_only=True)
class EncoderTrial:
    config: Config
    result: Result
    folds: dict[int, FoldInputs]

    @classmethod
    def of(cls, study: Study, kind: str, settings: Mapping[str, Any]) -> Self:
        """For slides, `study.features` holds the files that will be read. `settings` enter the key."""
        splits = study.labelled_splits().sort_values(["fold", "slide_id"])
        study.check_enough_is_left()
        identities = {fold: identify(spec, study.config.seed) for fold, spec in study.encoders.items()}
        images = study.cohort.paths
        folds, inputs = {}, []
        for fold in study.folds:
            rows = splits[splits.fold == fold]
            made = study.features[fold][0] if study.features else None
            files, fingerprints = (made.files, made.fingerprints) if made else (images, study.contents)
            names = rows.slide_id.tolist()
            encoder = identities[fold].spec if identities else None
            folds[fold] = FoldInputs(rows=rows, files={name: files[name] for name in names}, encoder=encoder)
            inputs += [rows[SPLIT_COLUMNS].to_numpy().tolist(), [fingerprints[name] for name in names]]
        decided_by = {
            **settings,
            "seed": study.config.seed,
            "encoders": {fold: identity.digest for fold, identity in identities.items()},
            "inputs": {fold: levels[0].key for fold, levels in study.features.items()},
            "slides": digest(inputs),
            "remarks": study.remarks(),
        }
        name = next(iter(identities.values())).name if identities else "features"
        return cls(config=study.config, result=Result(study.out, kind, name, decided_by), folds=folds)

    @property
    def splits(self) -> pd.DataFrame:
        return pd.concat([fold.rows for fold in self.folds.values()], ignore_index=True)

    @property
    def is_finished(self) -> bool:
        return (self.result.folder / "metrics.csv").exists()

    def check_cost(self, work: str, passes: int) -> None:
        """Refuse an encoder that cannot load, or `passes` of a tile through it that would take a CPU days."""
        spec = next(iter(self.folds.values())).encoder
        assert spec
        refuse_days_on_cpu(self.config, work, passes * tile_flops(spec))


def judge_encoders(
    studies: Sequence[Study],
    plan: Callable[[Study], EncoderTrial],
    calls_of: Callable[[EncoderTrial], list[Call]],
    run: Callable[[list[Call], Config], list[Any]],
    finish: Callable[[EncoderTrial, list[Any]], None],
) -> list[UPath | Exception]:
    """Run the calls of all unfinished trials together, each trial once. A failure harms no other trial."""
    trials: dict[Study, EncoderTrial] = {}
    owners: dict[UPath, Study] = {}
    calls: dict[Study, list[Call]] = {}

    def prepare(study: Study) -> None:
        trial = trials[study] = plan(study)
        if owners.setdefault(trial.result.folder, study) is study and not trial.is_finished:
            calls[study] = calls_of(trial)

    def conclude(study: Study) -> None:
        if errors := [outcome for outcome in outcomes[study] if isinstance(outcome, Exception)]:
            raise errors[0]
        finish(trials[study], outcomes[study])

    each(studies, prepare)
    if calls:
        with ExitStack() as working:
            for study in calls:
                working.enter_context(trials[study].result.working())
            returned = iter(run([call for own in calls.values() for call in own], studies[0].config))
            outcomes = {study: list(islice(returned, len(own))) for study, own in calls.items()}
            each(calls, conclude)
    return [
        study.error or owners[trials[study].result.folder].error or trials[study].result.folder for study in studies
    ]
