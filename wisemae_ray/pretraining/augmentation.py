"""Random resized crops, the eight flips and turns, and stain jitter, on uint8 pixels.

Choices are drawn for a whole batch, so a tile's do not depend on which worker has it.
"""

from typing import NamedTuple

import cv2
import numpy as np

_CROP_TRIES = 10
_LOG_ASPECT = np.log(4 / 3)

# Ruifrok and Johnston's optical densities of haematoxylin, eosin and DAB, a row each.
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_LOG_OF_LEVEL = np.log(np.maximum(np.arange(256), 1) / 255).astype(np.float32)


class View(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    symmetry: int  # 0 to 7. Bit 0 flips top and bottom, bit 1 left and right, and bit 2 then transposes.
    stain: np.ndarray | None  # (3, 4), an affine map of log intensities.


def draw_views(
    random: np.random.Generator, count: int, kept: slice, tile_px: int, min_crop: float, stain_jitter: float
) -> list[View]:
    """Draw `count` views, and return the `kept` ones."""
    geometry = np.column_stack([_draw_crops(random, count, tile_px, min_crop), random.integers(8, size=count)])[kept]
    stains = list(_draw_stains(random, count, stain_jitter)[kept]) if stain_jitter else [None] * len(geometry)
    return [View._make((*numbers, stain)) for numbers, stain in zip(geometry.tolist(), stains, strict=True)]


def render(tile: np.ndarray, view: View, out: np.ndarray) -> None:
    """Write a view of an RGB tile into `out`. Each call into OpenCV lets other threads run."""
    crop = tile[view.top : view.top + view.height, view.left : view.left + view.width]
    if view.symmetry & 3:
        crop = cv2.flip(crop, (0, 1, -1)[(view.symmetry & 3) - 1])
    if view.symmetry & 4:
        crop = cv2.transpose(crop)
    cv2.resize(crop, out.shape[:2], dst=out, interpolation=cv2.INTER_CUBIC)
    if view.stain is not None:
        cv2.convertScaleAbs(cv2.exp(cv2.transform(cv2.LUT(out, _LOG_OF_LEVEL), view.stain)), dst=out, alpha=255)


def _draw_crops(random: np.random.Generator, count: int, tile_px: int, min_crop: float) -> np.ndarray:
    """Return (count, 4): top, left, height, width. As in torchvision, the first try that fits wins, or the tile."""
    area = random.uniform(min_crop, 1, (count, _CROP_TRIES)) * tile_px**2
    aspect = np.exp(random.uniform(-_LOG_ASPECT, _LOG_ASPECT, (count, _CROP_TRIES)))
    tries = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=2))).astype(np.int64)
    tries = np.concatenate([tries, np.full((count, 1, 2), tile_px)], axis=1)
    sizes = tries[np.arange(count), (tries <= tile_px).all(axis=2).argmax(axis=1)]
    return np.column_stack([random.integers(tile_px - sizes + 1), sizes])


def _draw_stains(random: np.random.Generator, count: int, strength: float) -> np.ndarray:
    """Tellez et al. (2018): the amount of each stain is scaled by 1 ± strength and shifted by ± strength."""
    scales, shifts = random.uniform(-strength, strength, (2, count, 3))
    linear = _STAINS.T @ ((1 + scales)[:, :, None] * np.linalg.inv(_STAINS.T))
    return np.concatenate([linear, -(shifts @ _STAINS)[:, :, None]], axis=2)
