"""Pieces of the job for notebooks and your own training code. Each imports what it needs on first use."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from wisemae_ray.config.loading import ConfigSource, load_config

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np
    import pandas as pd
    import ray.data
    from matplotlib.figure import Figure
    from upath import UPath

    from wisemae_ray.config.root import Config
    from wisemae_ray.pretraining.tile_dataset import TileDataset
    from wisemae_ray.slides.survey import SlideSource

    Location = str | os.PathLike[str] | UPath


def wavelet_energy(images: Any, wavelet: str = "db4") -> Any:
    """Return each image's LH² + HL² + HH², for a NumPy or CuPy array on a scale of 0 to 255.

    RGB is (..., height, width, 3) and grey is (..., height, width). The result is (...) float64, on the same device.
    """
    from wisemae_ray.selection import energy

    return energy.wavelet_energy(images, wavelet)


def select_regions(slide: Location, *config: ConfigSource, **settings: Any) -> pd.DataFrame:
    """Score one slide, with no Ray and no workspace. Raises SlideError if it cannot be read.

    Returns a row for each tissue region: x, y and size (level-0 pixels), tissue, energy and selected.
    """
    from wisemae_ray.selection import regions

    loaded = load_config(*config, **settings)
    device = "cuda" if loaded.device == "cuda" else "cpu"
    return regions.select_regions(_source(slide, loaded), loaded.tiles, seed=loaded.seed, device=device)


def plot_selection(slide: Location, *config: ConfigSource, **settings: Any) -> Figure:
    """Draw one slide, its regions' energies, and the regions that `select_regions` selects."""
    from wisemae_ray.reporting import selection_plot

    loaded = load_config(*config, **settings)
    return selection_plot.plot_selection(_source(slide, loaded), select_regions(slide, loaded))


def torch_dataset(
    tiles: Location, slide_ids: Iterable[str] | None = None, transform: Callable[[np.ndarray], Any] | None = None
) -> TileDataset:
    """Return a result of `tiles` as a map-style dataset of (size, size, 3) uint8 RGB arrays.

    It holds every slide, test patients' too, unless `slide_ids` names some.
    """
    from wisemae_ray.pretraining.tile_dataset import TileDataset
    from wisemae_ray.workspace.files import as_path
    from wisemae_ray.workspace.tile_sets import finished_shards

    return TileDataset(finished_shards(as_path(tiles), slide_ids), transform)


def ray_dataset(tiles: Location, slide_ids: Iterable[str] | None = None) -> ray.data.Dataset:
    """Return a result of `tiles` as a Ray Dataset with the shards' columns. `image` is JPEG bytes.

    It holds every slide, test patients' too, unless `slide_ids` names some.
    """
    from wisemae_ray.runtime.shard_dataset import shards_as_ray_dataset
    from wisemae_ray.workspace.files import as_path

    return shards_as_ray_dataset(as_path(tiles), slide_ids)


def _source(slide: Location, config: Config) -> SlideSource:
    from wisemae_ray.cohort.discovery import find_slides
    from wisemae_ray.errors import InputError
    from wisemae_ray.slides.survey import survey

    paths = find_slides(str(slide)).paths
    if len(paths) != 1:
        raise InputError(f"{slide} holds {len(paths)} slides. Give one.")
    return survey(paths, {}, config.default_mpp)[0]
