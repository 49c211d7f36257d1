"""Tables of attention, written and merged a slide at a time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from wisemae_ray.workspace.files import local_copy
from wisemae_ray.workspace.parquet import parquet_writer, reading_parquet

SCHEMA = pa.schema(
    {"slide_id": pa.string(), "x": pa.int64(), "y": pa.int64(), "size": pa.int64(), "attention": pa.float32()}
)


class AttentionWriter:
    """Writes a row group for each slide, so that a reader takes one slide without the others."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer

    def add(self, slide_id: str, coords: np.ndarray | None, size_px: int | None, attention: np.ndarray) -> None:
        tiles = len(attention)
        x, y = (pa.nulls(tiles),) * 2 if coords is None else coords.T
        self.add_table(pa.table([pa.repeat(slide_id, tiles), x, y, pa.repeat(size_px, tiles), attention], SCHEMA.names))

    def add_table(self, table: pa.Table) -> None:
        self._writer.write_table(table.cast(SCHEMA), row_group_size=len(table))


@contextmanager
def attention_writer(path: UPath) -> Iterator[AttentionWriter]:
    with parquet_writer(path, SCHEMA) as writer:
        yield AttentionWriter(writer)


def merge_attention(target: UPath, slides_by_file: Mapping[UPath, list[str]]) -> None:
    """Write each slide's mean over all the files that hold it. A file's slides are listed in its order."""
    with ExitStack() as stack:
        places: dict[str, list[tuple[UPath, int]]] = {}
        files = {}
        for path, slides in slides_by_file.items():
            local = stack.enter_context(local_copy(path))
            with reading_parquet(path):
                files[path] = stack.enter_context(pq.ParquetFile(local, page_checksum_verification=True))
            for group, slide_id in enumerate(slides):
                places.setdefault(slide_id, []).append((path, group))

        def read(path: UPath, group: int) -> pa.Table:
            with reading_parquet(path):
                return files[path].read_row_group(group)

        with attention_writer(target) as writer:
            for _, groups in sorted(places.items()):
                tables = [read(*place) for place in groups]
                mean = np.mean([table["attention"].to_numpy() for table in tables], axis=0)
                writer.add_table(tables[0].drop_columns("attention").append_column("attention", pa.array(mean)))
