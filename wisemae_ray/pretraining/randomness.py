"""Every random choice follows from the seed and a step or an epoch, never from the rank or from earlier draws."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    WEIGHTS = 0
    ORDER = 1
    AUGMENTATION = 2
    MASKS = 3
    NEGATIVES = 4
    VALIDATION = 5


def draws(seed: int, purpose: Purpose, count: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, purpose, count])


def shuffles(random: np.random.Generator, tiles: int, views: int, patches: int, kept: slice) -> np.ndarray:
    """Draw the patch orders of a whole batch, and return the `kept` tiles': (tiles, views, patches)."""
    return random.random((tiles, views, patches))[kept].argsort(axis=2)
