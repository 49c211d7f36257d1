"""Slides as a classifier's input, read from the machine's one copy of the features."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import numpy as np
import torch

from wisemae_ray.classifiers.classifier import BagClassifier
from wisemae_ray.classifiers.job import Slide
from wisemae_ray.classifiers.model import Bag
from wisemae_ray.classifiers.node_cache import FeatureFile, stored
from wisemae_ray.classifiers.scaling import Moments
from wisemae_ray.workspace.features import Features, read_positions, require_finite

_KEPT_ON_CPU_BYTES = 32 << 20
_KEPT_SHARE_OF_GPU = 0.4


class BagReader:
    """Prepares bags for one classifier, and keeps as many as its device has room for."""

    def __init__(self, classifier: BagClassifier, dtype: torch.dtype) -> None:
        self.classifier = classifier
        self.dtype = dtype
        self._kept: dict[str, Bag] = {}
        self._room = _KEPT_ON_CPU_BYTES
        if classifier.device.type == "cuda":
            torch.cuda.empty_cache()
            self._room = int(_KEPT_SHARE_OF_GPU * torch.cuda.mem_get_info(classifier.device)[0])

    def read(self, slides: Sequence[Slide], most_tiles: int | None = None) -> Iterator[tuple[Slide, Bag]]:
        """Yield each slide's bag, or a sample of it in its own order, while the disk reads the next."""
        for slide, following in zip(slides, [*slides[1:], None], strict=False):
            if following and following.slide_id not in self._kept and most_tiles is None:
                for file in filter(None, following.files):
                    stored(file).read_ahead()
            rows = None
            if most_tiles is not None and slide.tiles > most_tiles:
                rows = torch.randperm(slide.tiles)[:most_tiles].sort().values
            yield slide, self._bag(slide, rows)

    def _bag(self, slide: Slide, rows: torch.Tensor | None) -> Bag:
        if slide.slide_id not in self._kept:
            levels = self._open(slide)
            size = sum(level.values.size for level in levels) * self.dtype.itemsize
            if size > self._room:
                finest = levels[0] if rows is None else _sample(levels[0], rows.numpy())
                return self.classifier.prepare([finest, *levels[1:]], self.dtype)
            self._room -= size
            self._kept[slide.slide_id] = self.classifier.prepare(levels, self.dtype)
        bag = self._kept[slide.slide_id]
        if rows is None:
            return bag
        return Bag(bag.features[rows], bag.coarser, None if bag.parents is None else bag.parents[rows])

    def _open(self, slide: Slide) -> list[Features]:
        return open_levels(slide, len(self.classifier.scalers[0].scale))


def open_levels(slide: Slide, dim: int) -> list[Features]:
    """Map a slide's features. Positions are read only if there are levels to link."""
    levels = []
    for file in slide.files:
        coords, size_px = positions(file) if file and len(slide.files) > 1 else (None, None)
        values = stored(file).open() if file else np.empty((0, dim), np.float32)
        levels.append(Features(values=values, coords=coords, size_px=size_px))
    return levels


@cache
def moments(file: FeatureFile) -> Moments:
    """Read a file once in a process, which also finds values that are not finite."""
    found = Moments.of(stored(file).open())
    require_finite(file.path, found.variance)
    return found


@lru_cache(maxsize=4096)
def positions(file: FeatureFile) -> tuple[np.ndarray | None, int | None]:
    return read_positions(file.path)


def _sample(bag: Features, rows: np.ndarray) -> Features:
    return dataclasses.replace(bag, values=bag.values[rows], coords=None if bag.coords is None else bag.coords[rows])
