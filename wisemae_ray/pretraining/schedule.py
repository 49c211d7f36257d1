"""How many steps a run takes, and the learning rate at each. Pure functions, so resuming takes one integer."""

import math

from wisemae_ray.config.pretrain import PretrainSettings


def batch_size(settings: PretrainSettings, tiles: int) -> int:
    """Return the global batch. With fewer tiles than that, a batch is all of them."""
    return min(settings.batch_size, tiles)


def total_steps(settings: PretrainSettings, tiles: int) -> int:
    steps = settings.epochs * (tiles // batch_size(settings, tiles)) if tiles else 0
    return min(steps, settings.max_steps or steps)


def learning_rate(settings: PretrainSettings, done: int, steps: int) -> float:
    """Return the rate of the step after `done` steps: a linear rise, then a cosine. No step has a rate of zero."""
    warmup = round(settings.warmup * steps)
    if done < warmup:
        return settings.lr * (done + 1) / warmup
    return settings.lr * (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2
