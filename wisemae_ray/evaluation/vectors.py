"""The one vector that a probe sees of each tile image or slide."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from upath import UPath

from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.console import progress, some
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.colour import bag_histogram, colour_histogram
from wisemae_ray.evaluation.tile_images import read_tiles
from wisemae_ray.workspace.features import read_positions
from wisemae_ray.workspace.file_sets import StoredFile
from wisemae_ray.workspace.moments import moments_of
from wisemae_ray.workspace.thumbnails import read_thumbnail

if TYPE_CHECKING:
    from wisemae_ray.encoders.loading import Encoder

Vectors = dict[str, np.ndarray]

_BAGS_IN_MEMORY = 4


def embed_images(paths: Mapping[str, UPath], encoder: "Encoder", threads: int) -> tuple[Vectors, Vectors]:
    """Return each image's features and its colour histogram, decoding it once."""
    features: list[np.ndarray] = []
    colours: list[np.ndarray] = []

    def noting_colours(block: np.ndarray) -> np.ndarray:
        colours.extend(map(colour_histogram, block))
        return block

    blocks = read_tiles(list(paths.values()), encoder.tile_px, threads)
    with progress("Embedding", len(paths), "tiles") as advance:
        for batch in encoder.stream(map(noting_colours, blocks)):
            features.extend(batch)
            advance(len(batch))
    if bad := [name for name, vector in zip(paths, features, strict=True) if not np.isfinite(vector).all()]:
        raise InputError(
            f"The encoder {encoder.name} gives NaN or infinity for {some(bad)}. Set embed.precision to float32."
        )
    return dict(zip(paths, features, strict=True)), dict(zip(paths, colours, strict=True))


def mean_features(files: Collection[StoredFile]) -> Vectors:
    """Return the mean of each file's bag, by its path."""
    means: Vectors = {}
    with ThreadPoolExecutor(_BAGS_IN_MEMORY) as pool, progress("Reading features", len(files), "slides") as advance:
        for file, found in zip(files, pool.map(moments_of, files), strict=True):
            means[str(file.path)] = found.mean
            advance()
    return means


def slide_colours(paths: Mapping[str, UPath]) -> Vectors:
    """Return the colour histogram of each bag in a result of `embed`."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(_slide_colour, paths.values()), strict=True))


def by_case(bags: BagSet, by_path: Vectors) -> Vectors:
    """Average the vectors of each case's files over their tiles."""
    return {
        case.case_id: sum(by_path[str(file.path)] * (file.tiles / case.tiles) for file in case.files[0])  # type: ignore[misc]
        for case in bags
    }


def _slide_colour(path: UPath) -> np.ndarray:
    coords, size_px = read_positions(path)
    assert coords is not None and size_px
    thumbnail, extent_px = read_thumbnail(path)
    return bag_histogram(thumbnail, coords, size_px, extent_px)
