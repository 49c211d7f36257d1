"""Which regions are selected: by energy, at random, or by energy and difference from each other."""

import math

import numpy as np

# `diverse` chooses among this many times as many regions as it selects, the highest in energy.
DIVERSE_POOL = 2
# Its cost is the square of the pool, so a larger pool is dealt into groups that choose apart.
_DIVERSE_GROUP = 4096


def by_energy(energy: np.ndarray, tiles: np.ndarray, keep: float, max_tiles: int | None) -> np.ndarray:
    """Return the indices of the top share of regions, rounded up, best first, until they hold `max_tiles`.

    Args:
        tiles: How many tiles each region would give.
    """
    count = math.ceil(round(keep * len(energy), 9))  # 0.2 * 15 is a little more than 3.
    top = np.argsort(-energy, kind="stable")[:count]
    return top if max_tiles is None else top[np.cumsum(tiles[top]) - tiles[top] < max_tiles]


def at_random(top: np.ndarray, tiles: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Replace each of the `top` regions by a random one with as many tiles, so that the tile budget is equal."""
    chosen = np.empty_like(top)
    for size in np.unique(tiles[top]):
        places = tiles[top] == size
        chosen[places] = generator.choice(np.flatnonzero(tiles == size), places.sum(), replace=False)
    return chosen


def by_difference(top: np.ndarray, tiles: np.ndarray, energy: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Replace the `top` regions by as many, with as many tiles, that are high in energy and differ from each other.

    Args:
        features: (regions, n), in any units.
    """
    pool = np.argsort(-energy, kind="stable")[: DIVERSE_POOL * len(top)]
    points = (features - features[pool].mean(axis=0)) / (features[pool].std(axis=0) + 1e-9)
    groups = -(-len(pool) // _DIVERSE_GROUP)
    chosen = []
    for group in range(groups):
        members = pool[group::groups]
        quota = np.bincount(tiles[top[group::groups]], minlength=tiles.max() + 1)
        chosen.append(members[_farthest_first(points[members], tiles[members], quota)])
    return np.concatenate(chosen)


def _farthest_first(points: np.ndarray, kinds: np.ndarray, quota: np.ndarray) -> list[int]:
    """From the first point on, take the one that is farthest from all taken, until each kind's quota is met."""
    points = points.astype(np.float32)
    squares = np.square(points).sum(axis=1)
    distance = np.where(quota[kinds] > 0, np.float32(np.inf), np.float32(-np.inf))
    taken = []
    for _ in range(quota.sum()):
        taken.append(best := int(distance.argmax()))
        np.minimum(distance, squares - points @ (2 * points[best]) + squares[best], out=distance)
        distance[best] = -np.inf
        quota[kinds[best]] -= 1
        if not quota[kinds[best]]:
            distance[kinds == kinds[best]] = -np.inf
    return taken
