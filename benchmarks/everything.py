"""Run every benchmark, each in a process of its own, and print one table of all the ratios."""

import importlib
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from benchmarks.figures import Figure, as_markdown, options

BENCHMARKS = ("pretrain", "embed", "tiles", "energy", "loader", "mil", "probe")


def _measure(name: str, device: str, quick: bool) -> list[Figure]:
    # A spawned process spawns its own, which would charge a peer's DataLoader workers for importing torch.
    multiprocessing.set_start_method(None, force=True)
    figures: list[Figure] = importlib.import_module(f"benchmarks.{name}").measure(device, quick)
    return figures


def measure_each(names: Sequence[str], device: str, quick: bool) -> Iterator[tuple[list[Figure], str]]:
    """Yield each benchmark's figures, and a line that says how it ended."""
    for name in names:
        started = time.monotonic()
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            try:
                figures = process.submit(_measure, name, device, quick).result()
                yield figures, f"{name}: {time.monotonic() - started:.0f} s"
            except Exception as error:  # One failure should not cost the other figures.
                lacking = error.name if isinstance(error, ModuleNotFoundError) else None
                if lacking and not lacking.startswith(("wisemae_ray", "benchmarks", "tests")):
                    yield [], f"{name}: skipped, as {lacking} is not installed"
                else:
                    yield [], f"{name}: FAILED, {error!r}"


if __name__ == "__main__":
    arguments = options(__doc__).parse_args()
    measured = list(measure_each(BENCHMARKS, arguments.device, arguments.quick))
    print(as_markdown([figure for figures, _ in measured for figure in figures]))
    print(*(ending for _, ending in measured), sep="\n")
    sys.exit(any("FAILED" in ending for _, ending in measured))
