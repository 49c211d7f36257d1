"""Messages and progress. Both go to stderr, so that stdout holds only results."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

LOG_LINE_EVERY_S = 20.0
_SHORTEST_MEASURE_S = 2.0

# Slide names and labels are text, never markup.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints through rich, which keeps messages above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record) if self.level <= logging.DEBUG else record.getMessage()
        if record.levelno >= logging.WARNING:
            colour = "red" if record.levelno >= logging.ERROR else "yellow"
            _console.print(f"{record.levelname.lower()}: {text}", style=colour)
        else:
            _console.print(text)


screen = _ConsoleHandler(logging.INFO)  # At DEBUG it shows tracebacks too. A command's log file always has them.
log = logging.getLogger("wisemae")
log.addHandler(screen)
log.setLevel(logging.DEBUG)
log.propagate = False
logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # It would print its errors' tracebacks.


@cache
def log_once(message: str, level: int = logging.WARNING) -> None:
    """Say once in a command what every slide or worker would repeat."""
    log.log(level, "%s", message)


@contextmanager
def warnings_shown_once() -> Iterator[None]:
    """Folds, targets and variants find the same faults. The screen shows each once, and the log file keeps all."""
    shown: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        count = len(shown)
        shown.add(record.getMessage())
        return len(shown) > count

    screen.addFilter(is_new)
    try:
        yield
    finally:
        screen.removeFilter(is_new)


class Advance(Protocol):
    def __call__(self, n: float = 1, note: str = "") -> None:
        """Count `n` more units as done, and show `note` beside the rate."""


class Pace:
    """The rate of work over the later half of its time, so that start-up and the first slow steps do not count."""

    def __init__(self, now: float) -> None:
        self._began = now
        self._marks: deque[tuple[float, float]] = deque()  # Times, and the work that was done by then.

    def note(self, now: float, done: float) -> float | None:
        """Return the units a second, or None while it is too early to say."""
        if not done:
            self._began = now  # Time spent waiting for workers says nothing about their speed.
            return None
        marks, halfway = self._marks, min((self._began + now) / 2, now - _SHORTEST_MEASURE_S)
        if not marks or done > marks[-1][1]:
            marks.append((now, done))
        while len(marks) > 2 and marks[1][0] <= halfway:
            marks.popleft()
        then, done_then = marks[0]
        return (done - done_then) / (now - then) if then <= halfway and done > done_then else None


@contextmanager
def progress(description: str, total: float, unit: str = "", done: float = 0) -> Iterator[Advance]:
    """Show a bar with the time left; without a terminal, a log line now and then. With no `unit` it counts percent."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=_console,
        transient=True,
        disable=not _console.is_terminal,
    )
    task = bar.add_task(description, total=total, completed=int(done), status="starting")
    started = last_line = time.monotonic()
    done_before, pace = done, Pace(started)

    def advance(n: float = 1, note: str = "") -> None:
        nonlocal done, last_line
        done += n
        now = time.monotonic()
        parts = [f"{done:,.0f} of {total:,.0f} {unit}" if unit else f"{done / total:.0%}"]
        if done < total and (rate := pace.note(now, done - done_before)):
            parts.append(f"about {duration((total - done) / rate)} left")
        status = ", ".join(filter(None, [*parts, note]))
        bar.update(task, completed=done, status=status)
        if bar.disable and now - last_line > LOG_LINE_EVERY_S:
            last_line = now
            log.info("%s: %s", description, status)

    with bar:
        yield advance
    seconds, work = time.monotonic() - started, f"{done - done_before:,.0f} {unit}" if unit else "done"
    log.log(logging.INFO if seconds >= 1 else logging.DEBUG, "%s: %s in %s", description, work, duration(seconds))


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 0):.0f} s"


def some(names: Sequence[str], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
