"""Apply any map of colours at the cost of a look-up. A slide has few of the 16 million, so each is worked out once.

The look-up waits for memory. Nearby pixels differ more in brightness than in hue, so a colour's place in the table has
green as its lowest byte, and above it the differences of red and of blue from green. They then share cache lines.
"""

from collections.abc import Callable

import numba
import numpy as np
from numpy import uint8, uint32

ColourMap = Callable[[np.ndarray], np.ndarray]
"""Takes (colours, 3) uint8, and gives (colours, 3) on a scale of 0 to 255."""

_KNOWN = 1 << 24
_RUN = 512  # Pixels that pass through each of the look-up's loops together. Apart, those loops are vectorised.
_MOST_UNKNOWN = 1 << 15  # Pixels that wait for new colours.


class ColourTable:
    """Threads may work out the same colour at once, and then store the same word."""

    def __init__(self, colour_map: ColourMap) -> None:
        self._map = colour_map
        self._table = np.zeros(1 << 24, uint32)  # Only the pages that are written take memory.

    def __call__(self, images: np.ndarray) -> np.ndarray:
        images = images if images.flags.carray else images.copy()
        values, done = images.reshape(-1), 0
        waiting, places = np.empty(_MOST_UNKNOWN, np.int64), np.empty(_MOST_UNKNOWN, "<u4")
        while done < len(values):
            done, count = _look_up(values, self._table, done, waiting, places)
            if count:
                mapped = self._map(_colours_at(places[:count]))
                _learn(np.rint(mapped.clip(0, 255)).astype(uint8), places, self._table, values, waiting)
        return images


def _colours_at(places: np.ndarray) -> np.ndarray:
    green, red, blue, _ = places.view(uint8).reshape(-1, 4).T
    return np.column_stack([red + green, green, blue + green])


@numba.njit(cache=True, nogil=True)
def _learn(mapped: np.ndarray, places: np.ndarray, table: np.ndarray, values: np.ndarray, waiting: np.ndarray) -> None:
    for at, (red, green, blue) in enumerate(mapped):
        table[places[at]] = red | green << 8 | blue << 16 | _KNOWN
        values[waiting[at]], values[waiting[at] + 1], values[waiting[at] + 2] = red, green, blue


@numba.njit(cache=True, nogil=True)
def _look_up(
    values: np.ndarray, table: np.ndarray, start: int, waiting: np.ndarray, unknown: np.ndarray
) -> tuple[int, int]:
    """Map pixels in place, and note where those of unknown colours are. Return where it stopped, and their count."""
    places, words, count = np.empty(_RUN, uint32), np.empty(_RUN, uint32), 0
    while start < len(values) and count + _RUN <= len(waiting):
        run = values[start : start + 3 * _RUN]
        pixels, known = len(run) // 3, uint32(_KNOWN)
        for at in range(pixels):
            red, green, blue = run[3 * at], run[3 * at + 1], run[3 * at + 2]
            places[at] = green | uint32(uint8(red - green)) << 8 | uint32(uint8(blue - green)) << 16
        for at in range(pixels):
            words[at] = table[places[at]]
        for at in range(pixels):
            word = words[at]
            known = uint32(known & word)
            run[3 * at], run[3 * at + 1], run[3 * at + 2] = uint8(word), uint8(word >> 8), uint8(word >> 16)
        for at in range(0 if known else pixels):
            if not words[at]:
                waiting[count], unknown[count] = start + 3 * at, places[at]
                count += 1
        start += len(run)
    return start, count
