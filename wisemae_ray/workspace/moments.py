"""The mean and variance of each bag, which training and the probe both need."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wisemae_ray.workspace.features import read_features, require_finite
from wisemae_ray.workspace.file_sets import StoredFile

BLOCK_VALUES = 1 << 17  # Stays in a core's cache.
_KNOWN: dict[StoredFile, "Moments"] = {}


@dataclass(frozen=True)
class Moments:
    """Of each feature, over one bag's tiles."""

    tiles: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        tiles, dim = values.shape
        origin = values[0].astype(np.float32)
        sums, squares = np.zeros(dim), np.zeros(dim)
        step = max(1, BLOCK_VALUES // dim)
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, tiles, step):
                block = values[start : start + step] - origin
                sums += block.sum(axis=0)
                squares += np.einsum("ij,ij->j", block, block)
            return cls(tiles, origin + sums / tiles, np.maximum(squares / tiles - (sums / tiles) ** 2, 0))


def moments_of(file: StoredFile, read: Callable[[], np.ndarray] | None = None) -> Moments:
    """Read a file once in a process, by `read` if that is given. This also finds values that are not finite."""
    if file not in _KNOWN:
        found = Moments.of(read() if read else read_features(file.path).values)
        require_finite(file.path, found.variance)
        _KNOWN[file] = found
    return _KNOWN[file]
