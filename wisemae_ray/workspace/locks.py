"""Keep two commands from working in one folder at once."""

import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

from filelock import FileLock, Timeout
from upath import UPath

from wisemae_ray.console import log
from wisemae_ray.workspace.files import delete_file, is_local, read_bytes

LEASE_S = 60.0


def exclusive(folder: UPath) -> AbstractContextManager[None]:
    """Wait for any other holder. A killed one's lock ends at once on a disk, and after `LEASE_S` on a store."""
    announce = cache(lambda: log.info("Waiting for another command that is working in %s", folder))
    return _file_lock(folder / ".lock", announce) if is_local(folder) else _lease(folder / ".claims", announce)


@contextmanager
def _file_lock(path: UPath, announce: Callable[[], None]) -> Iterator[None]:
    lock = FileLock(str(path))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        announce()
        held = lock.acquire(poll_interval=1)
    with held:
        yield


@contextmanager
def _lease(claims: UPath, announce: Callable[[], None]) -> Iterator[None]:
    """Write a claim, and hold the lock if it is then the only one. Not every store has conditional writes."""
    own = claims / uuid.uuid4().hex
    released = threading.Event()

    def claim() -> None:
        own.fs.pipe_file(own.path, uuid.uuid4().hex.encode())

    def keep_renewing() -> None:
        while not released.wait(LEASE_S / 6):
            with suppress(Exception):  # Each store has errors of its own, and the next turn may succeed.
                claim()

    renewing = threading.Thread(target=keep_renewing, daemon=True)
    first_seen: dict[bytes, float] = {}
    try:
        while True:
            if not _has_rival(own, first_seen):
                claim()
                if not _has_rival(own, first_seen):
                    break
                delete_file(own)
            announce()
            time.sleep(random.uniform(0, LEASE_S / 12))
        renewing.start()
        yield
    finally:
        released.set()
        if renewing.is_alive():
            renewing.join()
        with suppress(Exception):  # Then the claim runs out.
            delete_file(own)


def _has_rival(own: UPath, first_seen: dict[bytes, float]) -> bool:
    """Delete the claims that stayed unchanged for a whole lease. That needs no clocks to agree."""
    found = False
    for name in own.fs.find(own.parent.path):
        rival = own.with_name(name.rpartition("/")[2])
        if rival != own:
            with suppress(FileNotFoundError):
                if time.monotonic() - first_seen.setdefault(read_bytes(rival), time.monotonic()) > LEASE_S:
                    delete_file(rival)
                else:
                    found = True
    return found
