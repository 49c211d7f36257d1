"""Python's garbage collector, in the processes that are ours alone: the command line's and the workers."""

import atexit
import gc


def collect_less_often() -> None:
    """Full collections take a fifth of the time of importing torch, and most of an exit. Others stay as frequent."""
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
