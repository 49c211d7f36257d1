"""The failures that a user can act on. Each message names the file, the cause and the remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_STORE_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google")


class InputError(ValueError):
    """A setting or an input file is wrong. The command line exits with status 2."""


class SlideError(Exception):
    """One slide cannot be read. It fails alone, and the command line exits with status 3."""


def is_machines_fault(error: BaseException) -> bool:
    """Tell a full disk or a failing GPU, which no retry mends and for which no slide is to blame."""
    kind = type(error)
    on_gpu = kind.__name__ in ("AcceleratorError", "OutOfMemoryError") and kind.__module__.startswith("torch")
    on_disk = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    return on_gpu or on_disk or kind.__module__.startswith("cupy")


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn what file systems and object stores raise into messages."""
    try:
        yield
    except Exception as error:
        is_refusal = isinstance(error, PermissionError | NotADirectoryError | FileExistsError | FileNotFoundError)
        if is_refusal or getattr(error, "errno", None) == errno.EROFS or "Credentials" in type(error).__name__:
            raise InputError(f"{error}. Check that --out and the inputs exist, and that you may use them.") from error
        if type(error).__module__.startswith(_STORE_CLIENTS):
            raise RuntimeError(f"The object store failed: {error}. Finished work is kept: run this again.") from error
        raise
