"""Files that appear whole or not at all, on a local disk or an object store."""

import io
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from upath import UPath

from wisemae_ray.errors import InputError

PARTIAL_SUFFIX = ".partial"
TEXT_COLUMNS = (
    "slide_id",
    "patient",
    "site",
    "label",
    "prediction",
    "path",
    "reason",
    "fingerprint",
    "variant",
    "content",
)

# A spreadsheet runs a cell that starts like this as a formula. A leading quote keeps it text.
_FORMULA_START = r"'*[=+\-@\t\r]"
_NUMBER = r"[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?$"
_NEEDS_QUOTE = re.compile(rf"^(?!{_NUMBER})(?={_FORMULA_START})")
_ADDED_QUOTE = re.compile(rf"^'(?!{_NUMBER})(?={_FORMULA_START})")


def as_path(location: str | os.PathLike[str] | UPath) -> UPath:
    """Return an absolute local path, or a URI's path. Workers have another working directory."""
    text = str(location).removeprefix("file://")
    if "://" not in text:
        return UPath(os.path.abspath(os.path.expanduser(text)))
    try:
        # Other processes write to the same store, so a cached listing would be stale.
        path = UPath(text, use_listings_cache=False)
        _ = path.fs
    except (ImportError, ValueError) as error:
        raise InputError(f"{text}: {error}. s3:// needs the package s3fs, and gs:// needs gcsfs.") from error
    return path


def is_local(path: UPath | Path) -> bool:
    return isinstance(path, Path) or path.protocol in ("", "file", "local")


@contextmanager
def atomic_file(path: UPath) -> Iterator[Path]:
    """Yield a local file to write. It becomes `path` on success, and leaves no trace on failure."""
    if not is_local(path):
        with tempfile.TemporaryDirectory(prefix="wisemae-") as scratch:
            partial = Path(scratch, "upload")
            yield partial
            path.fs.put_file(str(partial), path.path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(str(path.parent), f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        partial.replace(str(path))
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def local_copy(path: UPath) -> Iterator[Path]:
    """Yield the file itself if it is local, or else a download that is deleted afterwards."""
    if is_local(path):
        yield Path(str(path))
        return
    with tempfile.TemporaryDirectory(prefix="wisemae-") as scratch:
        copy = Path(scratch, path.name)
        with copy.open("wb") as target, path.open("rb") as source:
            while block := source.read(32 << 20):
                target.write(block)
        yield copy


def file_sizes(folder: UPath) -> dict[str, int]:
    """Map each file below a folder, by its relative name, to its size. One listing serves all."""
    root = folder.path.rstrip("/") + "/"
    found = folder.fs.find(folder.path, detail=True)
    return {name.removeprefix(root): info["size"] for name, info in found.items()}


def read_bytes(path: UPath) -> bytes:
    """Read in one request. A file that is opened on a store fails if a running stage replaces it meanwhile."""
    content: bytes = path.read_bytes() if is_local(path) else path.fs.cat_file(path.path)
    return content


def write_bytes(path: UPath, content: bytes) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(content)


def update_bytes(path: UPath, content: bytes) -> None:
    """Write only a change, so that a rerun with no work touches no file."""
    if not path.exists() or read_bytes(path) != content:
        write_bytes(path, content)


def write_json(path: UPath, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1) + "\n").encode())


def read_json(path: UPath) -> Any:
    with _as_damaged(path):
        return json.loads(read_bytes(path))


@contextmanager
def _as_damaged(path: UPath) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or delete the result that holds it.") from error


def write_table(path: UPath, table: pd.DataFrame) -> None:
    """Write CSV in which no text is a formula to a spreadsheet. `read_table` gives the text back."""
    content = _edit_text(table, _NEEDS_QUOTE, "'").to_csv(index=False, lineterminator="\n").encode()
    update_bytes(path, content)


def read_table(path: UPath) -> pd.DataFrame:
    """Read one of our own tables. IDs stay text, and only an empty cell is missing."""
    file = io.BytesIO(read_bytes(path))
    with _as_damaged(path):
        table = pd.read_csv(file, dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False, na_values=[""])
    return _edit_text(table, _ADDED_QUOTE, "")


def _edit_text(table: pd.DataFrame, pattern: re.Pattern[str], replacement: str) -> pd.DataFrame:
    def edit(cell: Any) -> Any:
        return pattern.sub(replacement, cell, count=1) if isinstance(cell, str) else cell

    edited = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        edited[column] = table[column].map(edit)
    return edited.rename(columns=edit)
