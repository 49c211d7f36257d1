"""The training loop of every model and both recipes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from wisemae_ray.classifiers.learner import Learner
from wisemae_ray.classifiers.optimisers import Adam, AdamByUnit
from wisemae_ray.classifiers.passes import Passes, Stacked


def train(passes: Passes) -> Iterator[int]:
    """Yield each epoch's number as it ends. Afterwards each learner holds the weights that it keeps."""
    schedule, learners = passes.schedule, passes.learners
    weights, decay = passes.parameters, schedule.weight_decay
    optimiser = AdamByUnit(weights, decay, isinstance(passes, Stacked)) if schedule.is_fast else Adam(weights, decay)
    for epoch in range(schedule.epochs):
        train_losses = []
        for step, losses in enumerate(passes.epoch(epoch), epoch * schedule.steps):
            optimiser.step(schedule.rate(step))
            train_losses.append(losses)
        validates = bool(schedule.patience) or schedule.reads_whole_bags(epoch + 1)
        val_losses = [_val_loss(passes, learner, validates) for learner in learners]
        # The epoch's one wait for a GPU.
        both = torch.stack([torch.stack(train_losses).mean(0), torch.stack(val_losses)], 1).tolist()
        for learner, (train_loss, val_loss) in zip(learners, both, strict=True):
            learner.end_epoch(train_loss, val_loss, schedule)
        yield epoch + 1
        if all(learner.has_stopped for learner in learners):
            break
    for learner in learners:
        learner.end_training()


def _val_loss(passes: Passes, learner: Learner, validates: bool) -> Tensor:
    val, send = learner.fold.val, passes.store.send
    if not (validates and val.cases):
        return torch.full((), math.nan, device=passes.store.device)
    outputs = torch.stack([found.logits for found in passes.outputs(learner, val.cases, passes.dtype)])
    return passes.target.loss(outputs.float(), send(val.truths), send(val.weights / len(val.cases)))
