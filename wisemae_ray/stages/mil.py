"""`mil`: train and evaluate slide classifiers. Torch and Ray are imported only if there is work."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self, TypeVar

from wisemae_ray.classifiers.experiment import Experiment
from wisemae_ray.classifiers.job import Training, trials_of
from wisemae_ray.classifiers.node_cache import release_copies
from wisemae_ray.classifiers.site_groups import sites_of
from wisemae_ray.config.root import Config
from wisemae_ray.errors import InputError
from wisemae_ray.runtime.cluster import local_device, resolve_device, uses_cluster
from wisemae_ray.runtime.placement import run_calls
from wisemae_ray.stages.cases import bag_sets
from wisemae_ray.stages.probe import probe_control
from wisemae_ray.stages.step import Cost, Products, attempt
from wisemae_ray.stages.study import Study
from wisemae_ray.stages.supervised_step import SupervisedStep
from wisemae_ray.workspace.keys import decisive

StepT = TypeVar("StepT")

ALGORITHM_VERSION = 5
_BRIEF_SECONDS = 40  # Of one core or GPU. Ray would take about as long to start and to share this out.
_TRIAL_SECONDS = 20  # Trainings share a trial up to this.
_CORES_A_GPU = 50
_MEMORY_WORTH_A_GPU = 1 << 25


class MilStep(SupervisedStep):
    stage, noun, gives = "mil", "result", "mil"

    @classmethod
    def plan(cls, study: Study, made: Products) -> dict[int, Self]:
        if (study.folds[0], study.config.mil.levels - 1) not in made.features:
            raise InputError("hagmil needs features at three magnifications. Give --slides in place of --features.")
        return {
            0: cls(
                study,
                bag_sets(study, made.features, made.encoders, study.config.mil.unit, study.config.mil.levels),
                made.encoders,
            )
        }

    def name_and_settings(self) -> tuple[str, dict[str, Any]]:
        return "-".join(self.config.mil.models), {"version": ALGORITHM_VERSION, "mil": decisive(self.config.mil)}

    def cost(self) -> Cost:
        return Cost(trainings=len(self.bags) * self.config.mil.trainings)

    def objection(self) -> str | None:
        for bags in self.bags:
            if self.config.mil.search and bags.part("val").rows.empty:
                return "mil.search chooses on validation patients, and there are none. Give split.ratios a second part."
            if self.config.mil.site_robust is True and sites_of(bags.part("train").rows).max(initial=0) < 1:
                return (
                    "mil.site_robust needs training patients from two sites or more. Give the label table a site "
                    "column, or leave the setting at auto."
                )
        return super().objection()

    def _advance(self, experiment: Experiment) -> list[Training]:
        if not (pending := experiment.pending()):
            self.write_result([experiment.finish(), *probe_control(self.config, self.bags)], self.config.mil.models)
        return pending

    @classmethod
    def train_all(cls, steps: Sequence[Self]) -> dict[Self, Exception]:
        """Do all trainings at once, and once more for each round of a search."""
        errors: dict[Self, Exception] = {}
        experiments = {
            step: Experiment(step.result.folder, step.config.mil, step.config.seed, step.bags) for step in steps
        }
        try:
            while experiments:
                due: dict[Self, list[Training]] = {}
                for step, experiment in experiments.items():
                    if isinstance(pending := attempt(step._advance, experiment), Exception):
                        errors[step] = pending
                    elif pending:
                        due[step] = pending
                errors |= _run(due, steps[0].config) if due else {}
                experiments = {step: experiments[step] for step in due if step not in errors}
        finally:
            release_copies()
        return errors


def _run(due: Mapping[StepT, Sequence[Training]], config: Config) -> dict[StepT, Exception]:
    """Return the first error of each step that has one."""
    trainings = list(chain(*due.values()))
    memory = max(training.working_bytes for training in trainings)
    wants_gpu = config.device == "cuda" or memory >= _MEMORY_WORTH_A_GPU
    has_gpu = wants_gpu and (resolve_device if uses_cluster() else local_device)(config) == "cuda"
    cores = _CORES_A_GPU if has_gpu else 1
    trials = [(step, trial) for step, own in due.items() for trial in trials_of(own, _TRIAL_SECONDS * cores)]
    trials = [(step, trial) for step, trial in trials if not all(training.is_done() for training in trial)]
    trainings = [training for _, trial in trials for training in trial if not training.is_done()]
    outcomes = run_calls(
        [partial(_train, trial) for _, trial in trials],
        config,
        "Training classifiers",
        wants_gpu=wants_gpu,
        brief=sum(training.seconds for training in trainings) < _BRIEF_SECONDS * cores,
        memory_bytes=memory,
    )
    ended = reversed(list(zip(trials, outcomes, strict=True)))
    return {step: outcome for (step, _), outcome in ended if isinstance(outcome, Exception)}


def _train(trial: Sequence[Training], device: str, threads: int) -> Iterator[float]:
    from wisemae_ray.classifiers.trial import run_trainings

    return run_trainings(trial, device)
