"""Turns shards into one worker's share of each batch, ahead of the model and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import simplejpeg
import torch
from torch import Tensor
from upath import UPath

from wisemae_ray.pretraining.augmentation import SYMMETRIES, View, draw_views, render
from wisemae_ray.pretraining.method import Method
from wisemae_ray.pretraining.order import TileOrder
from wisemae_ray.pretraining.randomness import Purpose, seeded_rng
from wisemae_ray.pretraining.schedule import batch_size
from wisemae_ray.pretraining.shard_reader import ShardReader, damaged
from wisemae_ray.workspace.shards import ROWS_PER_GROUP

T = TypeVar("T")

BATCHES_AHEAD = 3
_READ_STEPS_AHEAD = 8
_VIEWS_PER_TASK = 16


@dataclass(frozen=True)
class ViewBatch:
    step: int  # Steps done before this one.
    tiles: np.ndarray  # The tile numbers of the whole batch, over all workers.
    share: range  # The part of them that is here.
    views: list[Tensor]  # For each of the method's groups of views: (share, copies, px, px, 3) uint8.
    masks: Tensor  # (share, ...), as the method drew them.

    def split(self, size: int) -> list["ViewBatch"]:
        cuts = (slice(start, start + size) for start in range(0, len(self.share), size))
        return [
            replace(self, share=self.share[cut], views=[group[cut] for group in self.views], masks=self.masks[cut])
            for cut in cuts
        ]


class StepReads(NamedTuple):
    step: int
    tiles: np.ndarray
    sources: list[tuple[int, int, Future[list[memoryview]]]]  # For each tile of the share: row group, row, its JPEGs.


class Loader:
    """A batch is a function of the seed and the step alone, and `share` picks a part of it."""

    def __init__(self, reader: ShardReader, method: Method, share: range) -> None:
        self._reader = reader
        self._method = method
        self._share = share
        self._order = TileOrder(reader.group_sizes, batch_size(method.settings, reader.tiles), method.seed)

    def batches(self, steps: range, threads: int, device: torch.device) -> Generator[ViewBatch, None, None]:
        """Yield the batches on `device`. Close the iterator to stop its threads early."""
        copying = torch.cuda.Stream(device) if device.type == "cuda" else None
        with closing(self.reads(steps)) as reads, _pool(1) as planner, _pool(threads) as decoders:
            if copying:  # A new thread starts on the first GPU, where pinning memory may open a context.
                planner.submit(torch.cuda.set_device, copying.device).result()
            started = (planner.submit(lambda: self._start(next(reads), decoders, bool(copying))) for _ in steps)
            for pending in _ahead(started, BATCHES_AHEAD):
                batch, tasks = pending.result()
                for task in tasks:
                    task.result()
                yield _upload(batch, copying) if copying else batch

    def reads(self, steps: range) -> Generator[StepReads, None, None]:
        """Read each step's row groups, so far ahead that even a small share keeps every connection busy."""
        at_once = self._reader.reads_at_once
        with _pool(at_once) as readers:
            ahead = max(_READ_STEPS_AHEAD, at_once * ROWS_PER_GROUP // len(self._share))
            yield from _ahead(self._request(steps, readers), ahead)

    def _request(self, steps: range, readers: ThreadPoolExecutor) -> Iterator[StepReads]:
        """A row group is dropped with the last step that holds it."""
        held: dict[int, Future[list[memoryview]]] = {}
        for step in steps:
            tiles = self._order.tiles(step)
            groups, rows = (numbers.tolist() for numbers in self._reader.locate(tiles[self._share]))
            held = {
                group: held.get(group) or readers.submit(self._reader.read, group) for group in dict.fromkeys(groups)
            }
            yield StepReads(step, tiles, [(group, row, held[group]) for group, row in zip(groups, rows, strict=True)])

    def _start(self, reads: StepReads, decoders: ThreadPoolExecutor, pin: bool) -> tuple[ViewBatch, list[Future[None]]]:
        method, share, (step, tiles, _) = self._method, self._share, reads
        random, groups, tasks = seeded_rng(method.seed, Purpose.AUGMENTATION, step), [], []
        tile_at: Callable[[int], np.ndarray] = partial(self._tile, reads)
        if sum(group.copies for group in method.views()) > 1:
            tile_at = cache(tile_at)
        for group in method.views():
            kept = slice(share.start * group.copies, share.stop * group.copies)
            views = draw_views(random, len(tiles) * group.copies, kept, method.tile_px, group)
            groups.append(
                torch.empty(len(share), group.copies, group.px, group.px, 3, dtype=torch.uint8, pin_memory=pin)
            )
            images = groups[-1].flatten(0, 1).numpy()
            tasks += [decoders.submit(self._fill, images, indices, tile_at, views) for indices in _by_symmetry(views)]
        random = seeded_rng(method.seed, Purpose.MASKS, step)
        masks = torch.from_numpy(method.draw_masks(random, len(tiles), slice(share.start, share.stop)))
        return ViewBatch(step, tiles, share, groups, masks.pin_memory() if pin else masks), tasks

    def _tile(self, reads: StepReads, at: int) -> np.ndarray:
        group, row, jpegs = reads.sources[at]
        return _decode(jpegs.result()[row], self._method.tile_px, self._reader.path_of(group))

    def _fill(
        self, images: np.ndarray, indices: list[int], tile_at: Callable[[int], np.ndarray], views: list[View]
    ) -> None:
        copies = len(views) // len(self._share)
        tiles = (tile_at(index // copies) for index in indices)
        images[indices] = render(tiles, [views[index] for index in indices], images.shape[1])


def sample_tiles(reader: ShardReader, most: int, tile_px: int, random: np.random.Generator) -> Tensor:
    """Return random tiles as they are stored, (tiles, px, px, 3) uint8."""

    def load(group: int, row: int) -> np.ndarray:
        return _decode(reader.read(group)[row], tile_px, reader.path_of(group))

    chosen = random.choice(reader.tiles, min(most, reader.tiles), replace=False)
    with _pool(reader.reads_at_once) as readers:
        return torch.from_numpy(np.stack(list(readers.map(load, *reader.locate(chosen)))))


def _decode(jpeg: memoryview, tile_px: int, shard: UPath) -> np.ndarray:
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


def _upload(batch: ViewBatch, copying: torch.cuda.Stream) -> ViewBatch:
    """Copy on a stream of its own, while the GPU still computes the step before."""
    computing = torch.cuda.current_stream(copying.device)
    with torch.cuda.stream(copying):
        masks, *views = (tensor.to(copying.device, non_blocking=True) for tensor in (batch.masks, *batch.views))
    computing.wait_stream(copying)
    for tensor in (masks, *views):
        tensor.record_stream(computing)
    return replace(batch, views=views, masks=masks)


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
