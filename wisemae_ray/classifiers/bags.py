"""The tiles of many bags, read once for all the models that train on them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from wisemae_ray.classifiers.classifier import BagClassifier
from wisemae_ray.classifiers.model import Bag
from wisemae_ray.classifiers.node_cache import positions, stored
from wisemae_ray.cohort.bag_sets import Case
from wisemae_ray.workspace.features import Features
from wisemae_ray.workspace.file_sets import StoredFile
from wisemae_ray.workspace.moments import Moments, moments_of

_KEPT_ON_CPU_BYTES = 256 << 20
_KEPT_SHARE_OF_GPU = 0.4

Files = tuple[StoredFile, ...]


class TileStore:
    """Keeps in one table as many bags as the device has room for, as they are stored, and maps the others."""

    def __init__(self, cases: Iterable[Case], dim: int, device: str) -> None:
        self.dim, self.device = dim, torch.device(device)
        self._bags: list[Files] = list(dict.fromkeys(files for case in cases for files in case.files))
        self._numbers = {files: number for number, files in enumerate(self._bags)}
        for file in chain(*self._bags):
            moments(file)  # A bad file is named now, and not after the training.
        self.sizes = np.array([sum(file.tiles for file in files) for files in self._bags])
        self._starts = np.cumsum(self.sizes) - self.sizes
        is_half = all(stored(file).dtype == np.float16 for file in chain(*self._bags))
        self._dtype: type[np.floating] = np.float16 if is_half else np.float32
        dtype = torch.float16 if is_half else torch.float32
        ends = np.cumsum(self.sizes) * dim * dtype.itemsize
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            self._kept = int((ends <= _KEPT_SHARE_OF_GPU * torch.cuda.mem_get_info(self.device)[0]).sum())
        else:  # A part of a large cohort is no nearer here than in the page cache.
            self._kept = len(ends) if ends[-1] <= _KEPT_ON_CPU_BYTES else 0
        self._table = torch.empty(int(self.sizes[: self._kept].sum()), dim, dtype=dtype, device=device)
        for number in range(self._kept):
            self._values(number).copy_(torch.from_numpy(self._open(number)))

    def numbers(self, cases: Iterable[Case]) -> np.ndarray:
        """Return what `rows` and `sizes` know these cases' finest bags by."""
        return np.array([self._numbers[case.files[0]] for case in cases], int)

    def rows(self, numbers: np.ndarray, rows: np.ndarray) -> Tensor:
        """Take (...) bags and (..., tiles) rows of each to their stored values, (..., tiles, dim)."""
        if (is_kept := numbers < self._kept).all():
            found = self._table.index_select(0, self.send((self._starts[numbers][..., None] + rows).ravel()))
            return found.view(*rows.shape, self.dim)
        # The others are gathered on the host, and reach the device in one copy.
        picked = np.stack([self._pick(*own) for own in zip(numbers[~is_kept], rows[~is_kept], strict=True)])
        found = self.send(picked)
        if is_kept.any():
            places = np.argsort(np.argsort(is_kept.ravel(), kind="stable"))
            found = torch.cat([found, self.rows(numbers[is_kept], rows[is_kept])])[self.send(places)]
        return found.view(*rows.shape, self.dim)

    def read(
        self, classifier: BagClassifier, cases: Sequence[Case], dtype: torch.dtype, most_tiles: int | None = None
    ) -> Iterator[Bag]:
        """Yield each case's bag, or a sample of it in its own order, while the disk reads the next."""
        for case, following in zip(cases, [*cases[1:], None], strict=False):
            if following and self._kept < len(self._bags) and most_tiles is None:
                for files in following.files:
                    for file in files if self._numbers[files] >= self._kept else ():
                        stored(file).read_ahead()
            rows = None
            if most_tiles is not None and case.tiles > most_tiles:
                rows = torch.randperm(case.tiles)[:most_tiles].sort().values.numpy()
            links = len(case.files) > 1
            levels = [self._level(files, None if level else rows, links) for level, files in enumerate(case.files)]
            yield classifier.prepare(levels, dtype)

    def send(self, array: np.ndarray) -> Tensor:
        """Copy to the device, without waiting for the work that it has queued."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def _level(self, files: Files, rows: np.ndarray | None, links: bool) -> Features:
        """Positions are read only if there are levels to link."""
        number = self._numbers[files]
        coords, size_px = positions(files[0]) if links and len(files) == 1 else (None, None)
        values = self._values(number) if rows is None else self.rows(np.array(number), rows)
        coords = coords if coords is None or rows is None else coords[rows]
        return Features(values=values, coords=coords, size_px=size_px)  # type: ignore[arg-type]

    def _values(self, number: int) -> Tensor:
        if number >= self._kept:
            return self.send(self._open(number))
        return self._table.narrow(0, self._starts[number], self.sizes[number])

    def _pick(self, number: int, rows: np.ndarray) -> np.ndarray:
        """Touch only these rows, also where a bag is several slides."""
        found, start = np.empty((len(rows), self.dim), self._dtype), 0
        for file in self._bags[number]:
            is_inside = (rows >= start) & (rows < start + file.tiles)
            found[is_inside] = stored(file).open()[rows[is_inside] - start]
            start += file.tiles
        return found

    def _open(self, number: int) -> np.ndarray:
        parts = [stored(file).open() for file in self._bags[number]] or [np.empty((0, self.dim), np.float32)]
        return np.concatenate(parts) if parts[1:] else parts[0]


def moments(file: StoredFile) -> Moments:
    return moments_of(file, lambda: stored(file).open())
