"""The picture beside each of our feature files, so that heatmaps and the colour control need no slide."""

import h5py
import numpy as np
import simplejpeg
from upath import UPath

from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import write_bytes


def write_thumbnail(features: UPath, thumbnail: np.ndarray) -> None:
    write_bytes(_beside(features), simplejpeg.encode_jpeg(np.ascontiguousarray(thumbnail)))


def read_thumbnail(features: UPath) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the RGB picture, and the level-0 (width, height) that it covers."""
    with features.open("rb") as stream, h5py.File(stream, "r") as file:
        described = file["coords"].attrs
        extent_px = int(described["level0_width"]), int(described["level0_height"])
    try:
        return simplejpeg.decode_jpeg(_beside(features).read_bytes()), extent_px
    except ValueError as error:
        raise InputError(f"{_beside(features)} is damaged ({error}). Delete it, and run again.") from error


def _beside(features: UPath) -> UPath:
    return features.parent / "thumbnails" / f"{features.stem}.jpg"
