"""Shards as a plain torch Dataset, for users' own training code. Our loop has a faster loader."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import simplejpeg
from torch.utils.data import Dataset
from upath import UPath

from wisemae_ray.pretraining.shard_reader import ShardReader
from wisemae_ray.workspace.files import as_path


class TileDataset(Dataset[Any]):
    """Each item reads its whole row group, of up to 32 tiles."""

    def __init__(self, shards: Sequence[UPath], transform: Callable[[np.ndarray], Any] | None = None) -> None:
        self._reader = ShardReader(shards)
        self._process = os.getpid()
        self.transform = transform

    def __len__(self) -> int:
        return self._reader.tiles

    def __getitem__(self, index: int) -> Any:
        if self._process != os.getpid():  # A store's client does not survive the fork of a DataLoader's worker.
            self._process, self._reader.shards = os.getpid(), [as_path(shard) for shard in self._reader.shards]
        (group,), (row,) = self._reader.locate(np.array([range(len(self))[index]]))
        image = simplejpeg.decode_jpeg(self._reader.read(group)[row])
        return self.transform(image) if self.transform else image
