"""Turns shards into one worker's share of each batch, ahead of the model and in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
import simplejpeg
import torch
from torch import Tensor
from upath import UPath

from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.pretraining.architecture import Architecture
from wisemae_ray.pretraining.augmentation import SYMMETRIES, View, draw_views, render
from wisemae_ray.pretraining.order import TileOrder
from wisemae_ray.pretraining.randomness import Purpose, draws, shuffles
from wisemae_ray.pretraining.schedule import batch_size
from wisemae_ray.pretraining.shard_reader import ShardReader, damaged
from wisemae_ray.workspace.files import is_local

T = TypeVar("T")

BATCHES_AHEAD = 3
_READ_STEPS_AHEAD = 8
_REMOTE_READS = 32  # An object store answers slowly, but many requests at once.
_LOCAL_READS = 4
_VIEWS_PER_TASK = 16


@dataclass(frozen=True)
class Batch:
    step: int  # Steps done before this one.
    tiles: np.ndarray  # The tile numbers of the whole batch, over all workers.
    places: range  # This worker's share of them.
    pixels: Tensor  # (places, views, px, px, 3) uint8
    shuffles: Tensor  # (places, views, patches)

    def part(self, start: int, stop: int) -> "Batch":
        return Batch(self.step, self.tiles, self.places[start:stop], self.pixels[start:stop], self.shuffles[start:stop])


@dataclass(frozen=True)
class _Plan:
    step: int
    tiles: np.ndarray
    sources: list[tuple[int, int, Future[list[memoryview]]]]  # For each place: row group, row, the group's images.


class Loader:
    """A batch is a function of the seed and the step alone, and `places` picks a part of it."""

    def __init__(self, reader: ShardReader, settings: PretrainSettings, tile_px: int, seed: int, places: range) -> None:
        self._reader = reader
        self._settings = settings
        self._shape = Architecture.of(settings, tile_px)
        self._seed = seed
        self._places = places
        self._order = TileOrder(reader.group_sizes, batch_size(settings, reader.tiles), seed)

    def batches(self, steps: range, threads: int, device: torch.device) -> Generator[Batch, None, None]:
        """Yield the batches on `device`. Close the iterator to stop its threads early."""
        reads = _LOCAL_READS if all(map(is_local, self._reader.shards)) else _REMOTE_READS
        copying = torch.cuda.Stream(device) if device.type == "cuda" else None
        with _pool(reads) as readers, _pool(1) as planner, _pool(threads) as decoders:
            if copying:  # A new thread starts on the first GPU, where pinning memory may open a context.
                planner.submit(torch.cuda.set_device, copying.device).result()
            plans = _ahead(self._plans(steps, readers), _READ_STEPS_AHEAD)
            started = (planner.submit(lambda: self._start(next(plans), decoders, bool(copying))) for _ in steps)
            for pending in _ahead(started, BATCHES_AHEAD):
                batch, tasks = pending.result()
                for task in tasks:
                    task.result()
                yield _upload(batch, copying) if copying else batch

    def _plans(self, steps: range, readers: ThreadPoolExecutor) -> Iterator[_Plan]:
        """Start reading each step's row groups. A group is dropped with the last plan that holds it."""
        held: dict[int, Future[list[memoryview]]] = {}
        for step in steps:
            tiles = self._order.tiles(step)
            groups, rows = (numbers.tolist() for numbers in self._reader.locate(tiles[self._places]))
            held = {
                group: held.get(group) or readers.submit(self._reader.read, group) for group in dict.fromkeys(groups)
            }
            yield _Plan(step, tiles, [(group, row, held[group]) for group, row in zip(groups, rows, strict=True)])

    def _start(self, plan: _Plan, decoders: ThreadPoolExecutor, pinned: bool) -> tuple[Batch, list[Future[None]]]:
        shape, settings, places = self._shape, self._settings, self._places
        views = draw_views(
            draws(self._seed, Purpose.AUGMENTATION, plan.step),
            len(plan.tiles) * shape.views,
            slice(places.start * shape.views, places.stop * shape.views),
            shape.tile_px,
            settings.min_crop,
            settings.stain_jitter,
        )
        size = (len(places), shape.views, shape.tile_px, shape.tile_px, 3)
        pixels = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
        images = pixels.flatten(0, 1).numpy()
        tasks = [decoders.submit(self._fill, images, indices, plan, views) for indices in _by_symmetry(views)]
        random = draws(self._seed, Purpose.MASKS, plan.step)
        own = slice(places.start, places.stop)
        masks = torch.from_numpy(shuffles(random, len(plan.tiles), shape.views, shape.patches, own))
        return Batch(plan.step, plan.tiles, places, pixels, masks.pin_memory() if pinned else masks), tasks

    def _fill(self, images: np.ndarray, indices: list[int], plan: _Plan, views: list[View]) -> None:
        sources = (plan.sources[index // self._shape.views] for index in indices)
        px = self._shape.tile_px
        tiles = (decode(jpegs.result()[row], px, self._reader.path_of(group)) for group, row, jpegs in sources)
        images[indices] = render(tiles, [views[index] for index in indices], px)


def decode(jpeg: memoryview, tile_px: int, shard: UPath) -> np.ndarray:
    tile = np.empty((tile_px, tile_px, 3), np.uint8)
    with suppress(ValueError):
        if simplejpeg.decode_jpeg(jpeg, buffer=tile).shape == tile.shape:
            return tile
    raise damaged(shard, f"a tile is no JPEG of {tile_px} x {tile_px} pixels")


def _by_symmetry(views: list[View]) -> Iterator[list[int]]:
    """Yield the indices of a few views at a time that `render` can take together."""
    for symmetry in range(SYMMETRIES):
        alike = [index for index, view in enumerate(views) if view.symmetry == symmetry]
        yield from (alike[start : start + _VIEWS_PER_TASK] for start in range(0, len(alike), _VIEWS_PER_TASK))


def _upload(batch: Batch, copying: torch.cuda.Stream) -> Batch:
    """Copy on a stream of its own, while the GPU still computes the step before."""
    computing = torch.cuda.current_stream(copying.device)
    with torch.cuda.stream(copying):
        pixels, masks = (tensor.to(copying.device, non_blocking=True) for tensor in (batch.pixels, batch.shuffles))
    computing.wait_stream(copying)
    pixels.record_stream(computing)
    masks.record_stream(computing)
    return Batch(batch.step, batch.tiles, batch.places, pixels, masks)


def _ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """Draw from `items` `count` earlier than the caller does."""
    drawn = deque(islice(items, count))
    while drawn:
        drawn.extend(islice(items, 1))
        yield drawn.popleft()


@contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(threads, thread_name_prefix="loader")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
