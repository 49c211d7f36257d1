"""Wavelet energy on the CPU in one fused pass, which keeps no more than one row of coefficients."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
import pywt
from numpy import float32, uint64

from wisemae_ray.selection.energy import LUMA

# Filters are padded to a multiple of TAPS, so that one unrolled kernel serves every wavelet.
TAPS = 8
# Rows are padded to a multiple of LANES, so that vector loops leave no remainder.
LANES = 64
RED, GREEN, BLUE = (float32(weight) for weight in LUMA)

_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# A helper that is compiled on its own is optimised again in its caller's cache, and the two copies round differently.
_inlined = numba.njit(inline="always", **_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class _Tables:
    filters: np.ndarray  # (2, taps): low and high pass, reversed.
    rows: np.ndarray  # The source row of each row of the image with its symmetric border.
    columns: np.ndarray  # Likewise.
    left: int  # Width of the border on the left.
    weights: np.ndarray  # 1 for each coefficient of a row, then 0 for the padding.


def energies_by_kernel(batch: np.ndarray, wavelet: str) -> np.ndarray:
    """Return (images, 3) band energies of (images, height, width) grey or (images, height, width, 3) RGB."""
    count, height, width = batch.shape[:3]
    if batch.ndim == 4 and batch.dtype == np.uint8:
        pixels = batch.reshape(count, height, 3 * width)
    else:
        pixels = np.asarray(batch @ np.array(LUMA) if batch.ndim == 4 else batch, np.float32)
    tables = _tables(wavelet, height, width)
    half = len(tables.weights) + tables.filters.shape[1] // 2
    planes = np.zeros((height, -(-2 * half // 16) * 16), np.float32)
    lines = np.zeros((6, planes.shape[1]), np.float32)
    energies = np.zeros((count, 3))
    pixels = np.require(pixels, requirements=["C", "W"])
    _score(
        pixels, width, tables.columns, tables.left, tables.filters, tables.rows, tables.weights, planes, lines, energies
    )
    return energies


@cache
def _tables(wavelet: str, height: int, width: int) -> _Tables:
    bank = pywt.Wavelet(wavelet)
    filters = np.pad(np.array([bank.dec_lo, bank.dec_hi], float32)[:, ::-1], ((0, 0), (0, -bank.dec_len % TAPS)))
    border = bank.dec_len - 2

    def with_border(length: int) -> np.ndarray:
        span = 2 * pywt.dwt_coeff_len(length, bank, "symmetric") - 2 + filters.shape[1]
        return np.pad(np.arange(length, dtype=np.uint64), (border, span), mode="symmetric")[:span]

    across = pywt.dwt_coeff_len(width, bank, "symmetric")
    return _Tables(
        filters=np.ascontiguousarray(filters),
        rows=with_border(height),
        columns=with_border(width),
        left=border,
        weights=np.pad(np.ones(across, np.float32), (0, -across % LANES)),
    )


@numba.njit(cache=True, **_OPTIONS)
def _score(
    pixels: np.ndarray,
    width: int,
    columns: np.ndarray,
    left: int,
    filters: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    planes: np.ndarray,
    lines: np.ndarray,
    energies: np.ndarray,
) -> None:
    """A whole batch at a call, so that a thread queues for the GIL only once."""
    for index in range(len(pixels)):
        lines.fill(0)
        _split_columns(pixels[index], width, columns, left, len(weights) + filters.shape[1] // 2, lines[5], planes)
        _add_band_energies(planes, filters, rows, weights, lines, energies[index])


# Indices below are unsigned: numba's test for negative ones would keep the loops from being vectorised.


@_inlined
def _split_columns(
    image: np.ndarray, width: int, columns: np.ndarray, left: int, half: int, line: np.ndarray, planes: np.ndarray
) -> None:
    """Write each row's luma with its border: even columns first, odd ones from `half`, so filters read no strides."""
    for y in range(uint64(len(image))):
        if image.itemsize == 1:
            for x in range(width):
                red, green, blue = image[y, uint64(3 * x)], image[y, uint64(3 * x + 1)], image[y, uint64(3 * x + 2)]
                line[uint64(left + x)] = RED * float32(red) + GREEN * float32(green) + BLUE * float32(blue)
        else:
            for x in range(width):
                line[uint64(left + x)] = image[y, uint64(x)]
        for x in range(uint64(left)):
            line[x] = line[uint64(left) + columns[x]]
        for x in range(uint64(left + width), uint64(len(columns))):
            line[x] = line[uint64(left) + columns[x]]
        for x in range(half):
            planes[y, uint64(x)], planes[y, uint64(half + x)] = line[uint64(2 * x)], line[uint64(2 * x + 1)]


@_inlined
def _add_band_energies(
    planes: np.ndarray, filters: np.ndarray, rows: np.ndarray, weights: np.ndarray, lines: np.ndarray, out: np.ndarray
) -> None:
    """For each row of coefficients, filter down into lines 0 and 1, then across into the bands in lines 2 to 4."""
    taps = filters.shape[1]
    half = len(weights) + taps // 2
    for top in range(0, len(rows) - taps + 1, 2):
        for first in range(0, taps, TAPS):
            carried = float32(first > 0)
            low, high, source = _eight(filters[0], first), _eight(filters[1], first), _eight(rows, top + first)
            for x in range(uint64(planes.shape[1])):
                smooth, rough = carried * lines[0, x], carried * lines[1, x]
                for tap in range(TAPS):
                    smooth += low[tap] * planes[source[tap], x]
                    rough += high[tap] * planes[source[tap], x]
                lines[0, x], lines[1, x] = smooth, rough
        horizontal = vertical = diagonal = float32(0)
        for first in range(0, taps, TAPS):
            carried = float32(first > 0)
            low, high = _eight(filters[0], first), _eight(filters[1], first)
            horizontal = vertical = diagonal = float32(0)  # Only the sums after the last taps count.
            for x in range(len(weights)):
                at = uint64(x)
                lh, hl, hh = carried * lines[2, at], carried * lines[3, at], carried * lines[4, at]
                for tap in range(TAPS):
                    column = uint64(x + first // 2 + tap // 2 + tap % 2 * half)
                    lh += low[tap] * lines[1, column]
                    hl += high[tap] * lines[0, column]
                    hh += high[tap] * lines[1, column]
                lines[2, at], lines[3, at], lines[4, at] = lh, hl, hh
                horizontal += weights[at] * lh * lh
                vertical += weights[at] * hl * hl
                diagonal += weights[at] * hh * hh
        out[0] += horizontal
        out[1] += vertical
        out[2] += diagonal


@_inlined
def _eight(values: np.ndarray, at: int) -> tuple[Any, ...]:
    """As a tuple the values stay in registers; from an array they would be loaded again after every store."""
    v = values[at:]
    return v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]
