"""Time every command, from the command line and from Python, on tiny, usual and ten times usual inputs.

A command line's time is that of its process, and its memory the peak of all its processes, Ray's included, less what
they share. From Python the commands are called in turn in one new process, so Ray starts once.
"""

import argparse
import logging
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

import wisemae_ray
from benchmarks.workloads import SMALL_MODELS, WORKLOADS
from tests.commands import flags
from wisemae_ray.cli import parse_arguments

SIZES = ("tiny", "usual", "large")


def command_lines(commands: tuple[str, ...], settings: dict[str, str], out: Path) -> Iterator[list[str]]:
    for command in commands:
        model = max(out.glob("mil/*"), key=lambda folder: folder.stat().st_mtime, default=None)
        yield [str(model) if word == "MODEL" else word for word in command.split()] + flags(settings | {"out": out})


def private_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def from_command_line(arguments: list[str]) -> str:
    peak, ended = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not ended.wait(0.2):
            peak = max(peak, private_bytes(process))

    started = time.perf_counter()
    with psutil.Popen(
        [sys.executable, "-m", "wisemae_ray", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        threading.Thread(target=watch, daemon=True).start()
        messages = process.communicate()[1]
    ended.set()
    if process.returncode:
        raise RuntimeError(f"{arguments[0]} failed: {messages.decode()}")
    return f"{time.perf_counter() - started:.1f} s, {peak / 1e9:.1f} GB"


def from_python(commands: tuple[str, ...], settings: dict[str, str], out: Path) -> list[str]:
    logging.disable(logging.WARNING)
    times = []
    for arguments in command_lines(commands, settings, out):
        command, _, values = parse_arguments(arguments)
        started = time.perf_counter()
        getattr(wisemae_ray, command)(values)
        times.append(f"{time.perf_counter() - started:.1f} s")
    wisemae_ray.shutdown()
    return times


def measure(axis: str, sizes: list[str], ways: list[str]) -> str:
    workload, columns = WORKLOADS[axis], {}
    for size in (workload.sizes[SIZES.index(name)] for name in sizes):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            settings = SMALL_MODELS | workload.make(folder, size)
            if "cli" in ways:
                lines = command_lines(workload.commands, settings, folder / "cli")
                columns[f"{size:,} {workload.unit}"] = [from_command_line(line) for line in lines]
            if "python" in ways:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    times = process.submit(from_python, workload.commands, settings, folder / "python")
                    columns[f"{size:,}, Python"] = times.result()
    names = [command if command.startswith("export") else command.split()[0] for command in workload.commands]
    rows = [[axis, *columns], ["---"] * (len(columns) + 1), *zip(names, *columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("axes", list(WORKLOADS)), ("sizes", SIZES), ("ways", ["cli", "python"])):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    options = parser.parse_args()
    for axis in options.axes:
        print(measure(axis, options.sizes, options.ways), end="\n\n", flush=True)
