"""The failures that a user can act on. Each message names the file, the cause and the remedy."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

_STORE_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google")
_REFUSALS = (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError)


class InputError(ValueError):
    """A setting or an input file is wrong. The command line exits with status 2."""


class SlideError(Exception):
    """One slide cannot be read. It fails alone, and the command line exits with status 3."""


class StorageError(RuntimeError):
    """A disk is full or an object store fails. The command line exits with status 1."""


def disk_fault(error: BaseException) -> int | None:
    """Return the errno of a full or read-only disk. Many libraries keep only its text."""
    texts = " ".join(map(str, _with_causes(error)))
    return next((code for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS) if os.strerror(code) in texts), None)


def store_fault(error: BaseException) -> BaseException | None:
    """Return the failure of an object store that lies behind an error. A refusal or a missing file is none."""
    causes = takewhile(lambda cause: not _is_refusal(cause), _with_causes(error))
    return next((cause for cause in causes if type(cause).__module__.startswith(_STORE_CLIENTS)), None)


def is_machines_fault(error: BaseException) -> bool:
    """Tell a full disk or a failing GPU, which no retry mends and for which no slide is to blame."""
    kind = type(error)
    on_gpu = kind.__name__ in ("AcceleratorError", "OutOfMemoryError") and kind.__module__.startswith("torch")
    return on_gpu or bool(disk_fault(error)) or kind.__module__.startswith("cupy")


def explained(error: Exception) -> Exception:
    """Return the error to show. Where storage failed, that replaces whatever a reader made of it.

    Pickling drops an error's causes, so a worker calls this before it answers.
    """
    if isinstance(error, StorageError):
        return error
    if (code := disk_fault(error)) and code != errno.EROFS:
        return StorageError(
            f"{error}. Free some space: `wisemae clean` shows what the workspace takes, and TMPDIR moves the "
            "temporary folder. Finished work is kept: then run this again."
        )
    if fault := store_fault(error):
        return StorageError(f"The object store failed: {fault}. Finished work is kept: run this again.")
    if code and not isinstance(error, InputError):
        return InputError(f"{error}. There is work to do, so give an --out that can be written to.")
    if _is_refusal(error):
        return InputError(f"{error}. Check that --out and the inputs exist, and that you may use them.")
    return error


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn what file systems and object stores raise into messages."""
    try:
        yield
    except Exception as error:
        if (shown := explained(error)) is error:
            raise
        raise shown from error


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, _REFUSALS) or "Credentials" in type(error).__name__


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
