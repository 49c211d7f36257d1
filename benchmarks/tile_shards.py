"""Shards for the pretraining benchmarks: real tiles if WISEMAE_TEST_DATA is set, and drawn ones otherwise."""

import os
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from upath import UPath

from wisemae_ray.workspace.shards import write_shard

TILE_PX = 224


def sample_jpegs(count: int) -> list[bytes]:
    """Return different tiles, encoded as `wisemae tiles` encodes them."""
    real = os.environ.get("WISEMAE_TEST_DATA")
    files = sorted(Path(real, "lung-tiles").glob("*/*.jpeg")) if real else []
    random = np.random.default_rng(0)
    tiles = (
        simplejpeg.decode_jpeg(files[index * len(files) // count].read_bytes()) if files else draw_tile(random, TILE_PX)
        for index in range(count)
    )
    return [simplejpeg.encode_jpeg(tile, quality=95, colorsubsampling="420") for tile in tiles]


def draw_tile(random: np.random.Generator, px: int) -> np.ndarray:
    """Draw purple blobs on pink fibres, with enough grain to compress like a scan."""

    def noise(cells: int) -> np.ndarray:
        return cv2.resize(random.standard_normal((cells, cells), np.float32), (px, px), interpolation=cv2.INTER_CUBIC)

    nuclei = np.clip(3 * (noise(random.integers(6, 18)) - random.uniform(0.5, 1.5)), 0, 1.2)
    fibres = np.clip(random.uniform(0.1, 0.6) + 0.2 * noise(4) + 0.1 * noise(px // 8) + 0.05 * noise(px // 2), 0, None)
    density = nuclei[..., None] * [0.65, 1.1, 0.45] + fibres[..., None] * [0.2, 1.0, 0.5]
    return (245 * np.exp(-density)).astype(np.uint8)


def write_shards(folder: Path, slides: list[list[bytes]]) -> tuple[UPath, ...]:
    """Write a shard for each list of JPEGs."""
    paths = tuple(UPath(folder) / f"slide-{index}.parquet" for index in range(len(slides)))
    for path, images in zip(paths, slides, strict=True):
        with write_shard(path, fingerprint="drawn") as shard:
            for row, image in enumerate(images):
                shard.add(slide_id=path.stem, x=row * TILE_PX, y=0, size=TILE_PX, mpp=0.25, energy=0.0, image=image)
    return paths
