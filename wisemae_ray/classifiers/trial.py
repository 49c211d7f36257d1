"""Some trainings from start to end: stack those that can be, train, predict, and write what each found."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from wisemae_ray.allocator import keep_freed_memory
from wisemae_ray.classifiers.attention_tables import write_attention
from wisemae_ray.classifiers.bags import TileStore
from wisemae_ray.classifiers.calibration import calibrate, outputs_of
from wisemae_ray.classifiers.fold import Fold
from wisemae_ray.classifiers.job import Training
from wisemae_ray.classifiers.learner import Learner
from wisemae_ray.classifiers.model import model_class
from wisemae_ray.classifiers.passes import BagByBag, Passes, Stacked
from wisemae_ray.classifiers.schedule import Schedule
from wisemae_ray.classifiers.training import train
from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import write_json
from wisemae_ray.workspace.tensors import write_tensors

_STACKED_VALUES = {"cpu": 1 << 20, "cuda": 1 << 27}  # In a step. On a CPU, more would not stay in the cache.
_HIDDEN_WIDTH = 192  # However few the features, a tile takes about as much room as this many.


def run_trainings(trainings: Sequence[Training], device: str) -> Iterator[float]:
    """Yield the share that is done after each epoch. The trainings are of one experiment."""
    keep_freed_memory()
    sets = dict.fromkeys(training.bags for training in trainings)
    store = TileStore((case for bags in sets for case in bags), trainings[0].bags.dim, device)
    folds = {bags: Fold(bags, trainings[0].settings, store) for bags in sets}
    done = 0
    for schedule, stack in _stacks(trainings, folds, store):
        if all(training.is_done() for training in stack):
            done += len(stack)
            continue
        learners = [Learner(one.model, folds[one.bags], one.settings, one.seed, store.device) for one in stack]
        passes = (Stacked if schedule.sample else BagByBag)(learners, schedule, store)
        for epoch in train(passes):
            yield (done + len(stack) * epoch / max(epoch + 1, stack[0].usual_epochs)) / len(trainings)
        for training, learner in zip(stack, learners, strict=True):
            if not training.is_done():
                _write(training, learner, passes)
        done += len(stack)
    yield 1.0


def _stacks(
    trainings: Sequence[Training], folds: dict[BagSet, Fold], store: TileStore
) -> Iterator[tuple[Schedule, list[Training]]]:
    alike = defaultdict(list)
    for training in trainings:
        fold = folds[training.bags]
        sizes = store.sizes[fold.train.numbers]
        schedule = Schedule.of(training.settings, model_class(training.model), fold, sizes)
        alike[training.model, fold.target.name, fold.site_axes, schedule].append(training)
    for (model, *_, schedule), group in alike.items():
        most = 1
        if schedule.sample and not _has_dropout(model):
            values = schedule.batch * schedule.sample * max(store.dim, _HIDDEN_WIDTH)
            most = max(1, _STACKED_VALUES[store.device.type] // values)
        count = math.ceil(len(group) / most)
        for number in range(count):
            yield schedule, group[number * len(group) // count : (number + 1) * len(group) // count]


def _has_dropout(model: str) -> bool:
    """Stacked models would draw their masks from one stream, so each one's result would depend on the others."""
    return any(isinstance(layer, nn.Dropout) and layer.p for layer in model_class(model)(1, 1).modules())


def _write(training: Training, learner: Learner, passes: Passes) -> None:
    record: dict[str, object] = {
        "history": list(map(dataclasses.asdict, learner.history)),
        "kept_epoch": learner.kept_epoch,
    }
    record["discounts_sites"] = bool(learner.fold.site_axes)
    if training.weights or len(training.tested.rows):
        if not math.isfinite(learner.history[learner.kept_epoch - 1].train_loss):
            raise InputError(
                f"Training {training.model} gave no finite loss at a rate of {passes.schedule.lr:g}. Lower mil.lr."
            )
        val, tested = learner.fold.val.cases, list(training.tested)
        outputs = outputs_of(passes.outputs(learner, val, torch.float32), passes)  # So that machines agree.
        if val and not passes.schedule.patience:
            outputs = calibrate(learner, passes, outputs)
        found = passes.outputs(learner, tested, torch.float32)
        scaled = (torch.cat([outputs, outputs_of(found, passes)]) * learner.classifier.output_scale.cpu()).tolist()
        record["outputs"] = {case.case_id: own for case, own in zip(val + tested, scaled, strict=True)}
    if training.weights:
        write_attention(training.attention, [own.attention.cpu().numpy() for own in found])
        write_tensors(training.weights, learner.classifier.state_dict())
    write_json(training.record, record)
