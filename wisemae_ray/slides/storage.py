"""The files that make up a slide, and their passage through scratch space when they are remote."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from upath import UPath

from wisemae_ray.errors import SlideError
from wisemae_ray.workspace.files import is_local

_SCRATCH_PREFIX = "wisemae-slide-"
_DOWNLOAD_BYTES = 32 << 20
_SPARE_BYTES = 256 << 20


class Heartbeat(Protocol):
    def __call__(self) -> None:
        """Say that a block of work is done, so that a watchdog can tell slow from stuck."""


def no_heartbeat() -> None:
    """The heartbeat where nothing is watching."""


@dataclass(frozen=True, kw_only=True)
class SlideFiles:
    main: UPath  # The file to open.
    sizes: dict[UPath, int]  # Bytes of every file, the main one included. All lie below its folder.


def slide_files(path: UPath) -> SlideFiles:
    """List a slide's files: a DICOM folder's, an MRXS file with its data folder, and so on."""
    info = path.fs.info(path.path)
    if info["type"] == "directory":
        sizes = _sizes_in(path)
        if not sizes:
            raise SlideError(f"{path}: the folder is empty. Copy the slide again.")
        return SlideFiles(main=max(sizes, key=sizes.__getitem__), sizes=sizes)
    companions = {}
    suffix = path.suffix.lower()
    if suffix == ".mrxs" and path.with_suffix("").is_dir():
        companions = _sizes_in(path.with_suffix(""))
    elif suffix in (".vms", ".vmu"):
        companions = {file: size for file, size in _sizes_in(path.parent).items() if file.name.startswith(path.stem)}
    return SlideFiles(main=path, sizes={**companions, path: info["size"]})


def _sizes_in(folder: UPath) -> dict[UPath, int]:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith(".") and file.is_file())
    return {file: file.stat().st_size for file in files}


@contextmanager
def local_slide(files: SlideFiles, heartbeat: Heartbeat = no_heartbeat) -> Iterator[Path]:
    """Yield the main file's local path. A remote slide is downloaded, and deleted again at exit."""
    if is_local(files.main):
        yield Path(str(files.main))
        return
    with _scratch_folder() as scratch:
        needed, free = sum(files.sizes.values()), shutil.disk_usage(scratch).free
        if needed + _SPARE_BYTES > free:
            raise SlideError(
                f"{files.main}: the slide needs {needed / 1e9:.1f} GB of scratch space, and {scratch.parent} has "
                f"{free / 1e9:.1f} GB free. Point TMPDIR to a larger disk, or use fewer workers."
            )
        for file in files.sizes:
            copy = scratch / file.path.removeprefix(files.main.parent.path).lstrip("/")
            copy.parent.mkdir(exist_ok=True)
            with file.open("rb", cache_type="none") as source, copy.open("wb") as target:
                while block := source.read(_DOWNLOAD_BYTES):
                    target.write(block)
                    heartbeat()
        yield scratch / files.main.name


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a private folder that is locked while in use, after deleting those that killed workers left."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        # An empty folder may be too new to be locked yet.
        with suppress(OSError):
            if any(folder.iterdir()):
                with _locked(folder, fcntl.LOCK_NB):
                    shutil.rmtree(folder)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
        stack.enter_context(_locked(folder))
        stack.callback(shutil.rmtree, folder)
        yield folder


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
