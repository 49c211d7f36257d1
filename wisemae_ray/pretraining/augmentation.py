"""Random resized crops, the eight flips and turns, and jitter of stains and colours, on uint8 pixels.

Choices are drawn for a whole batch, so a tile's do not depend on which worker has it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from wisemae_ray.pretraining.method import ViewGroup

SYMMETRIES = 8
_CROP_TRIES = 10
_LOG_ASPECT = np.log(4 / 3)
_CROSS_TALK, _OFFSET = 0.35, 0.15  # As shares of the change in gain.

# Ruifrok and Johnston's optical densities of haematoxylin, eosin and DAB, a row each.
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_LOG_OF_LEVEL = np.log(np.maximum(np.arange(256), 1) / 255).astype(np.float32)


class View(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    symmetry: int  # 0 to 7. Its bits, from the lowest: transpose, flip left and right, flip top and bottom.
    stain: np.ndarray | None  # (3, 4), an affine map of log intensities.
    colour: np.ndarray | None = None  # (3, 4), an affine map of intensities.


def draw_views(random: np.random.Generator, count: int, kept: slice, tile_px: int, group: ViewGroup) -> list[View]:
    """Draw `count` views, and return the `kept` ones."""
    geometry = np.column_stack([_draw_crops(random, count, tile_px, group), random.integers(SYMMETRIES, size=count)])
    stains, colours = (
        list(draw(random, count, strength)[kept]) if strength else [None] * len(geometry[kept])
        for draw, strength in ((_draw_stains, group.stain_jitter), (_draw_colours, group.colour_jitter))
    )
    drawn = zip(geometry[kept].tolist(), stains, colours, strict=True)
    return [View._make((*numbers, stain, colour)) for numbers, stain, colour in drawn]


def render(tiles: Iterable[np.ndarray], views: Sequence[View], px: int) -> np.ndarray:
    """Return a view of each RGB tile, (tiles, px, px, 3). The views all have one symmetry.

    Every call into OpenCV hands the GIL over, and that is what limits many threads. So whatever can be done to the
    tiles together is done to them as one tall image.
    """
    images = np.empty((len(views), px, px, 3), np.uint8)
    for tile, view, image in zip(tiles, views, images, strict=True):
        crop = tile[view.top : view.top + view.height, view.left : view.left + view.width]
        cv2.resize(crop, (px, px), dst=image, interpolation=cv2.INTER_CUBIC)
    tall = images.reshape(-1, px, 3)
    if stains := [view.stain for view in views if view.stain is not None]:
        logs = cv2.LUT(tall, _LOG_OF_LEVEL)
        for tile_logs, stain in zip(logs.reshape(images.shape), stains, strict=True):
            cv2.transform(tile_logs, stain, dst=tile_logs)
        cv2.convertScaleAbs(cv2.exp(logs, dst=logs), dst=tall, alpha=255)
    for view, image in zip(views, images, strict=True):
        if view.colour is not None:
            cv2.transform(image, view.colour, dst=image)
    return _turn(tall, views[0].symmetry)


def _turn(tall: np.ndarray, symmetry: int) -> np.ndarray:
    """Apply a symmetry to each tile of a tall image. NumPy's views move whole rows quickly, but not single pixels."""
    px = tall.shape[1]
    joined = cv2.transpose(tall) if symmetry & 1 else tall
    if symmetry & 2:
        cv2.flip(joined, 1, dst=joined)
    images = joined.reshape(px, -1, px, 3).swapaxes(0, 1) if symmetry & 1 else joined.reshape(-1, px, px, 3)
    if symmetry & 3 == 3:  # The tiles lay side by side, so the flip also reversed their order.
        images = images[::-1]
    return images[:, ::-1] if symmetry & 4 else images


def _draw_crops(random: np.random.Generator, count: int, tile_px: int, group: ViewGroup) -> np.ndarray:
    """Return (count, 4): top, left, height, width. As in torchvision, the first try that fits wins, or the tile."""
    area = random.uniform(group.min_crop, group.max_crop, (count, _CROP_TRIES)) * tile_px**2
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


def _draw_colours(random: np.random.Generator, count: int, strength: float) -> np.ndarray:
    """Each channel gets a gain of 1 ± strength, a little of the others and an offset. That share of views is grey."""
    bounds = np.column_stack([np.where(np.eye(3), 1, _CROSS_TALK), np.full(3, 255 * _OFFSET)])
    maps = np.eye(3, 4) + bounds * random.uniform(-strength, strength, (count, 3, 4))
    is_grey = random.random((count, 1, 1)) < strength
    return np.where(is_grey, maps.mean(axis=1, keepdims=True), maps)
