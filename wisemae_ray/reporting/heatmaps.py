"""Values of a slide's squares, drawn over its thumbnail or written for QuPath.

A thumbnail covers exactly the slide's level-0 `extent_px` (width, height). `coords` are the squares'
top left corners (x, y) and `size_px` is their side, both at level 0.
"""

import json
import math
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from upath import UPath

from wisemae_ray.workspace.files import write_bytes

ATTENTION_COLOURS = cv2.COLORMAP_TURBO
ENERGY_COLOURS = cv2.COLORMAP_VIRIDIS
SELECTION_RGB = (0, 150, 80)
_OPACITY = 0.55


def draw_heatmap(
    thumbnail: np.ndarray,
    extent_px: tuple[int, int],
    coords: ArrayLike,
    size_px: int,
    values: ArrayLike,
    colours: int = ATTENTION_COLOURS,
) -> np.ndarray:
    """Return the RGB thumbnail with each square coloured by its value's rank within the slide."""
    ranks = pd.Series(np.asarray(values, np.float64)).rank().to_numpy()
    shades = np.rint(255 * (ranks - 0.5) / max(len(ranks), 1))
    painted = _paint(thumbnail, extent_px, coords, size_px, shades)
    grey = cv2.cvtColor(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    blended = cv2.addWeighted(palette(colours)[painted], _OPACITY, grey, 1 - _OPACITY, 0)
    return np.where(painted[..., None] >= 0, blended, thumbnail)


def draw_selection(thumbnail: np.ndarray, extent_px: tuple[int, int], coords: ArrayLike, size_px: int) -> np.ndarray:
    """Return the RGB thumbnail with the squares outlined from within, and all else faded."""
    chosen = _paint(thumbnail, extent_px, coords, size_px, np.zeros(len(np.asarray(coords)))) >= 0
    picture = np.where(chosen[..., None], thumbnail, cv2.convertScaleAbs(thumbnail, alpha=0.6, beta=0.4 * 255))
    width = int(np.clip(size_px * thumbnail.shape[1] / extent_px[0] / 10, 1, 3))
    inner = cv2.erode(chosen.astype(np.uint8), np.ones((2 * width + 1,) * 2, np.uint8), borderValue=(0,))
    picture[chosen & (inner == 0)] = SELECTION_RGB
    return picture


def selection_panels(thumbnail: np.ndarray, extent_px: tuple[int, int], regions: pd.DataFrame) -> list[np.ndarray]:
    """Return the energy map and the selection of a regions table."""
    coords, size_px = regions[["x", "y"]].to_numpy(), int(regions["size"].iloc[0]) if len(regions) else 1
    return [
        draw_heatmap(thumbnail, extent_px, coords, size_px, regions["energy"], ENERGY_COLOURS),
        draw_selection(thumbnail, extent_px, coords[regions["selected"].to_numpy(bool)], size_px),
    ]


def palette(colours: int) -> np.ndarray:
    """Return an OpenCV colour map as (256, 3) RGB, from low to high."""
    return cv2.applyColorMap(np.arange(256, dtype=np.uint8), colours).reshape(256, 3)[:, ::-1]


def write_heatmap(
    path: UPath, thumbnail: np.ndarray, extent_px: tuple[int, int], coords: ArrayLike, size_px: int, values: ArrayLike
) -> None:
    """Write `draw_heatmap` as a PNG of the thumbnail's size."""
    picture = draw_heatmap(thumbnail, extent_px, coords, size_px, values)
    write_bytes(path, cv2.imencode(".png", picture[..., ::-1])[1].tobytes())


def write_geojson(
    path: UPath,
    coords: ArrayLike,
    size_px: int,
    measurements: Mapping[str, ArrayLike],
    classes: Sequence[str] | None = None,
) -> None:
    """Write the squares as QuPath tiles. A measurement that is not finite is left out, as JSON cannot hold it."""
    # A template is several times faster than json.dumps, which matters at 200,000 tiles a slide.
    template = (
        '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
        '"properties":{"objectType":"tile","measurements":{%s}%s}}'
    )
    left, top = np.asarray(coords, np.int64).reshape(-1, 2).T
    right, bottom = left + size_px, top + size_px
    ring = [edge.tolist() for edge in (left, top, right, top, right, bottom, left, bottom, left, top)]
    entries = [
        [f"{key}:{value:.9g}" if math.isfinite(value) else "" for value in np.asarray(values, np.float64).tolist()]
        for key, values in zip(map(json.dumps, measurements), measurements.values(), strict=True)
    ]
    measured = [",".join(filter(None, row)) for row in zip(*entries, strict=True)]
    classification = {name: f',"classification":{json.dumps({"name": name})}' for name in set(classes or ())}
    classed = [classification[name] for name in classes] if classes else [""] * len(left)
    features = ",\n".join(template % tile for tile in zip(*ring, measured, classed, strict=True))
    write_bytes(path, f'{{"type":"FeatureCollection","features":[\n{features}\n]}}\n'.encode())


def _paint(
    thumbnail: np.ndarray, extent_px: tuple[int, int], coords: ArrayLike, size_px: int, shades: np.ndarray
) -> np.ndarray:
    """Return each pixel's shade, or -1. Where squares are smaller than a pixel, the highest shows."""
    height, width = thumbnail.shape[:2]
    corners, scale = np.asarray(coords).reshape(-1, 2), np.divide((width, height), extent_px)
    starts = np.minimum(np.rint(corners * scale), np.floor((corners + size_px / 2) * scale))
    starts = starts.astype(int).clip(0, (width - 1, height - 1))
    ends = np.maximum(np.rint((corners + size_px) * scale).astype(int), starts + 1)
    painted = np.full((height, width), -1, np.int16)
    boxes = np.column_stack([starts, ends, shades])[np.argsort(shades)]
    for left, top, right, bottom, shade in boxes[np.isfinite(boxes[:, -1])].astype(int).tolist():
        painted[top:bottom, left:right] = shade
    return painted
