"""Run picklable calls as the trials of one Ray Tune experiment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wisemae_ray.config.root import Config
from wisemae_ray.console import progress
from wisemae_ray.runtime.capacity import Hardware, fitting
from wisemae_ray.runtime.cluster import connect, look, wait_for_room


def run_trials(
    calls: Sequence[Callable[[], Any]],
    config: Config,
    description: str,
    resources: Mapping[str, float] | None = None,
) -> list[Any]:
    """Return each call's result, or the exception that it raised. Ctrl-C raises KeyboardInterrupt.

    A call that returns a generator yields the share of its work that is done, from 0 to 1, and its
    result is what the generator returns. A call whose process dies is made again, so it must be safe
    to repeat. Tune remembers nothing between runs: the caller leaves out what is finished.

    `resources` are one trial's, such as {"CPU": 1, "GPU": 1}. By default they are `fair_share`.
    """
    if not calls:
        return []
    if resources is None:
        resources = fair_share(connect(config), len(calls), config.workers)

    from wisemae_ray.runtime.tuning import tune_calls

    hardware = look("cuda" if resources.get("GPU") else "cpu")
    limit = hardware.most(resources, min(len(calls), config.workers or len(calls)))
    with progress(description, len(calls)) as advance:
        return tune_calls(calls, resources, limit, advance)


def fair_share(hardware: Hardware, trials: int, workers: int | None, memory_bytes: int = 0) -> dict[str, float]:
    """Give a trial a GPU if that is the device, or else an equal part of the free cores.

    Asking for memory keeps large trials from crowding a node. The request is capped, so that one always fits.
    """
    hardware = wait_for_room(hardware.device)
    share, _ = hardware.share(min(trials, workers or trials))
    if hardware.device == "cuda":
        share["CPU"] = min(share["CPU"], 4)
    if memory_bytes:
        free = [node.get("memory", 0) for node in hardware.free if fitting(share, [node])]
        share["memory"] = min(memory_bytes, int(0.9 * min(free)))
    return share
