"""Keep two commands from training in one folder at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout
from upath import UPath

from wisemae_ray.console import log
from wisemae_ray.workspace.files import is_local


@contextmanager
def exclusive(folder: UPath) -> Iterator[None]:
    """Wait for any other holder. The lock ends with its process. An object store has none to offer."""
    if not is_local(folder):
        yield
        return
    lock = FileLock(str(folder / ".lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another command that is working in %s", folder)
        held = lock.acquire(poll_interval=1)
    with held:
        yield
