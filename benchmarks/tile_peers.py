"""What users do today with cuCIM or OpenSlide, PyWavelets and libjpeg-turbo: read a region at a time."""

import time
from collections.abc import Callable

import cv2
import numpy as np
import pandas as pd
import pywt

from wisemae_ray.workspace.shards import encode_tile

PEERS = ("OpenSlide", "cuCIM", "cuCIM with its cache")
TILE, REGION = 224, 896
_CACHE_MB = 32  # A row of regions fits. Larger caches were no faster.


def reader(peer: str, path: str) -> Callable[[int, int, int, int], np.ndarray]:
    """Open a slide with an empty cache. The function takes x, y, level and side, and gives RGB."""
    cv2.setNumThreads(1)
    if peer == "OpenSlide":
        import openslide

        slide = openslide.OpenSlide(path)
        slide.set_cache(openslide.OpenSlideCache(_CACHE_MB << 20))
        return lambda x, y, level, side: cv2.cvtColor(
            np.asarray(slide.read_region((x, y), level, (side, side))), cv2.COLOR_RGBA2RGB
        )
    from cucim import CuImage

    if "cache" in peer:
        CuImage.cache("per_process", memory_capacity=_CACHE_MB)
    image = CuImage(path)
    return lambda x, y, level, side: np.asarray(image.read_region((x, y), (side, side), level))


def warm_up(peer: str, path: str) -> None:
    reader(peer, path)(0, 0, 0, TILE)
    time.sleep(0.5)  # So that every process of the pool gets a call.


def handed_work(regions: pd.DataFrame, tiles: np.ndarray) -> np.ndarray:
    """Return a row for each region: x, y, and for each of its 16 tiles whether to encode it."""
    wanted = set(map(tuple, tiles.tolist()))
    offsets = range(0, REGION, TILE)
    corners = zip(regions.x, regions.y, strict=True)
    return np.array([[x, y, *((x + dx, y + dy) in wanted for dy in offsets for dx in offsets)] for x, y in corners])


def pywavelets_energy(image: np.ndarray) -> float:
    _, details = pywt.dwt2(cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY), "db4")
    return sum(float(np.vdot(band, band)) for band in details)


def score_and_encode(peer: str, path: str, work: np.ndarray) -> None:
    read = reader(peer, path)
    for x, y in work[:, :2].tolist():
        pywavelets_energy(read(x, y, 1, TILE))
    for x, y, *wanted in work[work[:, 2:].any(axis=1)].tolist():
        region = read(x, y, 0, REGION)
        for top, left in np.argwhere(np.reshape(wanted, (4, 4))) * TILE:
            encode_tile(region[top : top + TILE, left : left + TILE], 0.25)


def read_tiles(peer: str, path: str, corners: np.ndarray) -> None:
    read = reader(peer, path)
    for x, y in corners.tolist():
        read(x, y, 0, TILE)


def batched_decoding_rate(path: str, device: str) -> float:
    """Stored tiles a second that cuCIM decodes in large batches, with nothing copied back or done to them."""
    from cucim import CuImage

    image = CuImage(path)
    side = image.resolutions["level_tile_sizes"][0][0]
    locations = [(x * side, y * side) for y in range(8, 16) for x in range(32)]
    for _ in range(2):  # The first pass warms the decoder up.
        start = time.perf_counter()
        for _ in image.read_region(locations, (side, side), 0, num_workers=1, batch_size=128, device=device):
            pass
    return len(locations) / (time.perf_counter() - start)
