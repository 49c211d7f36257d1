"""Shards as a plain torch Dataset, for users' own training code. Our loop has a faster loader."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import simplejpeg
from torch.utils.data import Dataset
from upath import UPath

from wisemae_ray.pretraining.shard_reader import ShardReader


class TileDataset(Dataset[Any]):
    def __init__(self, shards: Sequence[UPath], transform: Callable[[np.ndarray], Any] | None = None) -> None:
        self._reader = ShardReader(shards)
        self.transform = transform

    def __len__(self) -> int:
        return self._reader.tiles

    def __getitem__(self, index: int) -> Any:
        (group,), (row,) = self._reader.locate(np.array([range(len(self))[index]]))
        image = simplejpeg.decode_jpeg(self._reader.read(group)[row])
        return self.transform(image) if self.transform else image
