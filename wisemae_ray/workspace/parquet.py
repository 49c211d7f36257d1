"""Parquet tables of regions and of attention, whose pages carry checksums."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import atomic_file


def write_parquet(path: UPath, table: pd.DataFrame) -> None:
    """The table's `attrs` are kept."""
    with atomic_file(path) as partial:
        table.to_parquet(partial, index=False, write_page_checksum=True)


@contextmanager
def parquet_writer(path: UPath, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    with atomic_file(path) as partial, pq.ParquetWriter(partial, schema, write_page_checksum=True) as writer:
        yield writer


def read_parquet(path: UPath, filters: list[tuple[str, str, Any]] | None = None) -> pd.DataFrame:
    with path.open("rb") as file, reading_parquet(path):
        return pd.read_parquet(file, filters=filters, page_checksum_verification=True)


@contextmanager
def reading_parquet(path: UPath) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and run the command that made it again.") from error
