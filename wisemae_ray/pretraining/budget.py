"""How many steps fit into `pretrain.hours`, from the speed of some trial steps that leave no trace."""

import time
from contextlib import closing
from itertools import count, islice

import torch

from wisemae_ray.console import log
from wisemae_ray.pretraining.distributed import DistributedContext
from wisemae_ray.pretraining.loader import Loader
from wisemae_ray.pretraining.schedule import MOST_STEPS
from wisemae_ray.pretraining.trainer import Trainer

_TRIAL_SHARE = 0.03  # No round starts after this part of the budget, and the last round doubles it at most.
_LONGEST_TRIAL_S = 30
_FEWEST_ROUNDS = 3  # The first steps are slow: memory is laid out, and the loader's queue is empty.
_TRAINING_SHARE = 0.95  # The rest is for validation, the probe and checkpoints.
_FEW_STEPS = 20


def affordable_steps(
    hours: float, trainer: Trainer, loader: Loader, threads: int, context: DistributedContext, device: torch.device
) -> int:
    """Return the same number on every worker, and leave the untrained `trainer` as it was."""
    budget_s = hours * 3600 / (context.world_size if device.type == "cuda" else 1)
    start = {name: value.to("cpu", copy=True) for name, value in trainer.state().items()}
    spent_s, since = 0.0, time.monotonic()
    with closing(loader.batches(range(MOST_STEPS), threads, device)) as batches:
        # Rounds of 1, 2, 4... steps, so that a GPU is seldom waited for. The last round gives the speed.
        for done in count():
            losses = [trainer.step(batch, 0.0) for batch in islice(batches, 2**done)]
            losses[-1].tolist()
            before_s, spent_s = spent_s, max(context.all_gather(time.monotonic() - since))
            is_enough = done + 1 >= _FEWEST_ROUNDS and spent_s > min(_TRIAL_SHARE * budget_s, _LONGEST_TRIAL_S)
            if is_enough or spent_s > budget_s:
                break
    # An optimiser starts from zeros.
    trainer.restore({name: torch.zeros_like(value, device="cpu") for name, value in trainer.state().items()} | start)
    step_s = (spent_s - before_s) / len(losses)
    steps = max(1, int(_TRAINING_SHARE * (budget_s - spent_s) / step_s))
    if steps < _FEW_STEPS and context.rank == 0:
        log.warning(
            "A step takes %.2g s, so pretrain.hours %g allows only %s, too few to learn from. Give more hours, or "
            "choose a smaller encoder or pretrain.batch_size.",
            *(step_s, hours, steps),
        )
    return steps
