"""Read many squares of a slide on several threads, decoding each stored tile once."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np

from wisemae_ray.errors import SlideError
from wisemae_ray.slides.pyramid import WHITE, Level, Slide
from wisemae_ray.slides.storage import Heartbeat, no_heartbeat

T = TypeVar("T")

# Slides are read in upright bands of this width, so the stored tiles that wait for the next row take bounded memory.
BAND_PX = 32768
MAX_SQUARE_PX = 8192
_BLOCK_BYTES = 16 * 224 * 224 * 3

_Place = tuple[int, int]  # Row and column of a stored tile.
_Piece = list[int]  # Square, top and left in it, top and left in the stored tile, height, width.


def reading_order(corners: np.ndarray) -> np.ndarray:
    """Return the permutation of (squares, 2) level-0 corners that reads fastest. It is the same for any file layout."""
    x, y = corners.T
    return np.lexsort((x, y, x // BAND_PX))


def level_for(slide: Slide, corners: np.ndarray, side_px: int, out_px: int) -> Level:
    """Return the coarsest level that holds the squares on its own pixel grid, in no less detail than is wanted."""
    step_px = math.gcd(side_px, int(np.gcd.reduce(corners, axis=None)))
    fitting = [
        level
        for level in slide.levels[1:]
        if level.exact and step_px % level.factor == 0 and side_px // level.factor >= out_px
    ]
    return (fitting or slide.levels[:1])[-1]


@dataclass(frozen=True, kw_only=True)
class _Block:
    """Consecutive squares, and the pieces of stored tiles that fill them."""

    span: slice
    overhangs: bool  # Some square passes the level's edge.
    decodes: dict[_Place, list[_Piece]]
    borrows: list[tuple[Future[np.ndarray], list[_Piece]]]  # Stored tiles that an earlier block decodes.
    lends: dict[_Place, Future[np.ndarray]]  # Those of its own that a later block needs.


def read_squares(
    slide: Slide,
    corners: np.ndarray,
    side_px: int,
    out_px: int,
    work: Callable[[slice, np.ndarray], T],
    *,
    threads: int,
    heartbeat: Heartbeat = no_heartbeat,
    level: Level | None = None,
    blocks_ahead: int = 2,
) -> Generator[T, None, None]:
    """Yield `work(span, images)` for consecutive blocks of squares, in order. Close it before the slide.

    Args:
        corners: (squares, 2) level-0 x and y, best in `reading_order`.
        side_px: Side of a square, level 0.
        out_px: Side of the (n, out_px, out_px, 3) uint8 images of `corners[span]` that `work` is given.
        work: Runs on the decoding threads.
        level: Where to read, if not at `level_for`.
        blocks_ahead: How many blocks may be under way or waiting, beyond two for each thread.
    """
    level = level or level_for(slide, corners, side_px, out_px)
    level_side_px = side_px // level.factor
    if level_side_px > MAX_SQUARE_PX:
        raise SlideError(
            f"{slide.name}: no pyramid level is coarse enough, so squares of {level_side_px:,} pixels would be read, "
            f"and the limit is {MAX_SQUARE_PX:,}. Lower tiles.score_mpp, tiles.mpp or tiles.size, or add a pyramid."
        )

    def run(block: _Block) -> T:
        return work(block.span, resized(_fill(block, level, level_side_px), out_px))

    squares_per_block = max(1, _BLOCK_BYTES // (3 * max(level_side_px, out_px) ** 2))
    pool = ThreadPoolExecutor(threads, thread_name_prefix="decode")
    pending: deque[Future[T]] = deque()

    def finished(leaving: int) -> Iterator[T]:
        while len(pending) > leaving:
            result = pending.popleft().result()
            heartbeat()
            yield result

    try:
        for block in _plan(corners, level, level_side_px, squares_per_block):
            pending.append(pool.submit(run, block))
            yield from finished(leaving=2 * threads + blocks_ahead)
        yield from finished(leaving=0)
    finally:
        pool.shutdown(cancel_futures=True)


def _fill(block: _Block, level: Level, side_px: int) -> np.ndarray:
    """Blocks start in order, and each decodes before it waits for an earlier one, so none waits for ever."""
    shape = (block.span.stop - block.span.start, side_px, side_px, 3)
    images = np.full(shape, WHITE, np.uint8) if block.overhangs else np.empty(shape, np.uint8)

    def paste(pixels: np.ndarray, pieces: list[_Piece]) -> None:
        for square, top, left, y, x, height, width in pieces:
            images[square, top : top + height, left : left + width] = pixels[y : y + height, x : x + width]

    try:
        for (place, pieces), pixels in zip(block.decodes.items(), level.decode(list(block.decodes)), strict=True):
            if place in block.lends:
                block.lends[place].set_result(pixels)
            paste(pixels, pieces)
    except BaseException as error:
        for promised in block.lends.values():
            if not promised.done():
                promised.set_exception(error)
        raise
    for borrowed, pieces in block.borrows:
        paste(borrowed.result(), pieces)
    return images


def resized(images: np.ndarray, out_px: int) -> np.ndarray:
    if images.shape[1] == out_px:
        return images
    interpolation = cv2.INTER_AREA if images.shape[1] > out_px else cv2.INTER_CUBIC
    targets = np.empty((len(images), out_px, out_px, 3), np.uint8)
    for image, target in zip(images, targets, strict=True):
        cv2.resize(image, (out_px, out_px), dst=target, interpolation=interpolation)
    return targets


def _plan(corners: np.ndarray, level: Level, side_px: int, squares_per_block: int) -> Iterator[_Block]:
    """Give each stored tile to the first block of its band that needs it, and keep it until the last."""
    band_starts = np.flatnonzero(np.diff(corners[:, 0] // BAND_PX, prepend=-1)).tolist()
    for start, stop in zip(band_starts, [*band_starts[1:], len(corners)], strict=False):
        origins = corners[start:stop] // level.factor
        overhanging = (origins + side_px > (level.width_px, level.height_px)).any(axis=1)
        pieces = _pieces(origins, level, side_px)
        firsts = range(0, len(origins), squares_per_block)
        bounds = np.searchsorted(pieces[:, 3], [*firsts, len(origins)])
        kept: dict[_Place, Future[np.ndarray]] = {}
        for first, begin, end in zip(firsts, bounds, bounds[1:], strict=False):
            last = min(first + squares_per_block, len(origins))
            by_place: dict[_Place, list[_Piece]] = {}
            needed_later = set()
            for row, column, last_user, *piece in pieces[begin:end].tolist():
                piece[0] -= first
                by_place.setdefault((row, column), []).append(piece)
                if last_user >= last:
                    needed_later.add((row, column))
            borrows = [
                (kept[place] if place in needed_later else kept.pop(place), by_place.pop(place))
                for place in list(by_place)
                if place in kept
            ]
            lends: dict[_Place, Future[np.ndarray]] = {place: Future() for place in by_place if place in needed_later}
            kept.update(lends)
            yield _Block(
                span=slice(start + first, start + last),
                overhangs=bool(overhanging[first:last].any()),
                decodes=by_place,
                borrows=borrows,
                lends=lends,
            )


def _pieces(origins: np.ndarray, level: Level, side_px: int) -> np.ndarray:
    """Cut squares along the stored grid.

    Returns:
        (pieces, 10), by square: a stored tile's row and column, the last square that needs it, and a `_Piece`.
    """
    rows, tops, ys, heights = _cuts(origins[:, 1], side_px, level.tile_height_px, level.height_px)
    columns, lefts, xs, widths = _cuts(origins[:, 0], side_px, level.tile_width_px, level.width_px)
    square, down, across = np.nonzero((heights > 0)[:, :, None] & (widths > 0)[:, None, :])
    along_y, along_x = (square, down), (square, across)
    row, column = rows[along_y], columns[along_x]
    tiles, tile = np.unique(row << 32 | column, return_inverse=True)
    last_user = np.zeros(len(tiles), np.int64)
    np.maximum.at(last_user, tile, square)
    piece = [square, tops[along_y], lefts[along_x], ys[along_y], xs[along_x], heights[along_y], widths[along_x]]
    return np.stack([row, column, last_user[tile], *piece], axis=1, dtype=np.int32)


def _cuts(starts: np.ndarray, side_px: int, tile_px: int, limit_px: int) -> tuple[np.ndarray, ...]:
    """Along one axis, for each square and each stored tile in its reach: the tile, both offsets, and the length."""
    starts = starts[:, None]
    tiles = starts // tile_px + np.arange(side_px // tile_px + 2)
    low = np.maximum(starts, tiles * tile_px)
    high = np.minimum(np.minimum(starts + side_px, limit_px), (tiles + 1) * tile_px)
    return tiles, low - starts, low - tiles * tile_px, high - low
