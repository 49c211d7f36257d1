"""How many steps a run takes, and the learning rate at each. Pure functions, so resuming takes one integer."""

import math

from wisemae_ray.config.pretrain import PretrainSettings

MOST_STEPS = 20_000_000


def batch_size(settings: PretrainSettings, tiles: int) -> int:
    """Return the global batch. With fewer tiles than that, a batch is all of them."""
    return min(settings.batch_size, tiles)


def total_steps(settings: PretrainSettings, tiles: int) -> int:
    """Under `hours` this is only a bound, and the workers decide."""
    if settings.hours:
        return MOST_STEPS
    steps = settings.epochs * (tiles // batch_size(settings, tiles)) if tiles else 0
    return min(steps, settings.max_steps or steps)


def learning_rate(settings: PretrainSettings, done: int, steps: int) -> float:
    return settings.lr * rate_share(done, steps, round(settings.warmup * steps))


def rate_share(done: int, steps: int, warmup_steps: int) -> float:
    """Return the share of the peak rate after `done` steps: a linear rise, then a cosine. It is never zero."""
    if done < warmup_steps:
        return (done + 1) / warmup_steps
    return (1 + math.cos(math.pi * (done - warmup_steps) / (steps - warmup_steps))) / 2
