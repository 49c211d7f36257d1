"""Shards: one Parquet file of JPEG tiles for each slide."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from upath import UPath

from wisemae_ray.workspace.files import atomic_file

ROWS_PER_GROUP = 32
_ROWS_PER_WRITE = 8 * ROWS_PER_GROUP
JPEG_QUALITY = 95
# Pixels finer than this are finer than the optics, so halving the resolution of their colour loses little.
_FULL_CHROMA_MPP = 0.35

SCHEMA = pa.schema(
    [
        pa.field("slide_id", pa.string(), nullable=False),
        pa.field("x", pa.int64(), nullable=False),
        pa.field("y", pa.int64(), nullable=False),
        pa.field("size", pa.int64(), nullable=False),
        pa.field("mpp", pa.float64(), nullable=False),
        pa.field("energy", pa.float64(), nullable=False),
        pa.field("image", pa.binary(), nullable=False),
    ]
)


def encode_tile(image: np.ndarray, mpp: float = math.inf) -> bytes:
    """Return a (height, width, 3) uint8 RGB tile, at so many microns per pixel, as a shard holds it."""
    subsampling = "420" if mpp < _FULL_CHROMA_MPP else "444"
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality=JPEG_QUALITY, colorsubsampling=subsampling)


class ShardWriter:
    """Collects tiles, and writes them a few row groups at a time."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._rows: list[tuple[str, int, int, int, float, float, bytes]] = []

    def add(self, *, slide_id: str, x: int, y: int, size: int, mpp: float, energy: float, image: bytes) -> None:
        """Append a tile. `x`, `y`, `size` and `mpp` describe it at level 0; `energy` is its region's."""
        self._rows.append((slide_id, x, y, size, mpp, energy, image))
        if len(self._rows) == _ROWS_PER_WRITE:
            self._flush()

    def _flush(self) -> None:
        if self._rows:
            columns = list(zip(*self._rows, strict=True))
            self._writer.write_table(pa.table(columns, schema=self._writer.schema), row_group_size=ROWS_PER_GROUP)
            self._rows = []


@contextmanager
def write_shard(path: UPath, fingerprint: str) -> Iterator[ShardWriter]:
    """Write a shard that appears whole or not at all.

    A row group's images are one plain page with a checksum, so that a loader can fetch them as one byte range.
    """
    with (
        atomic_file(path) as partial,
        pq.ParquetWriter(
            partial,
            SCHEMA.with_metadata({"fingerprint": fingerprint}),
            compression="NONE",
            use_dictionary=False,
            write_statistics=False,
            data_page_version="1.0",
            data_page_size=1 << 30,
            write_page_checksum=True,
        ) as writer,
    ):
        shard = ShardWriter(writer)
        yield shard
        shard._flush()


def write_image_shard(path: UPath, names: Sequence[str], images: Iterable[np.ndarray]) -> None:
    """Write RGB tiles that come from no slide. Each one's name stands as its `slide_id`."""
    with write_shard(path, fingerprint="") as shard:
        for name, image in zip(names, images, strict=True):
            shard.add(slide_id=name, x=0, y=0, size=len(image), mpp=math.nan, energy=math.nan, image=encode_tile(image))
