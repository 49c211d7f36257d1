"""Copy pieces of stored tiles into squares, many at a call.

NumPy would give up the GIL and queue for it again at every piece, and that stops threads scaling at about four.
"""

from collections.abc import Sequence

import numba
import numpy as np

# numba compiles once for each length of a tuple, so there is only one length.
TILES_PER_CALL = 16


def paste(images: np.ndarray, tiles: Sequence[np.ndarray], pieces: np.ndarray, first_tile: int) -> None:
    """Fill parts of (squares, side, side, 3) `images` from at most TILES_PER_CALL (height, width, 3) `tiles`.

    Args:
        pieces: (pieces, 8) int32: tile, top and left in it, square, top and left in it, height, width.
        first_tile: The number by which `pieces` knows the first of `tiles`.
    """
    plain = [tile if tile.flags.carray else tile.copy() for tile in tiles]
    _paste(images, tuple(plain + plain[:1] * (TILES_PER_CALL - len(plain))), pieces, first_tile)


@numba.njit(cache=True, nogil=True)
def _paste(images: np.ndarray, tiles: tuple[np.ndarray, ...], pieces: np.ndarray, first_tile: int) -> None:
    target, side = images.reshape(-1), images.shape[1]
    for index in range(len(pieces)):
        number, y, x, square, top, left, height, width = pieces[index]
        tile = tiles[number - first_tile]
        if y + height > tile.shape[0] or x + width > tile.shape[1] or tile.shape[2] != 3:
            raise IndexError("a reader gave a stored tile that is too small")
        source = tile.reshape(-1)
        for row in range(height):
            # Unsigned, so that the copy is vectorised.
            start = np.uint64(3 * ((y + row) * tile.shape[1] + x))
            into = np.uint64(3 * ((square * side + top + row) * side + left))
            for offset in range(np.uint64(3 * width)):
                target[into + offset] = source[start + offset]
