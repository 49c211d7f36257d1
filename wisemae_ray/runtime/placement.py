"""Run calls in this process where Ray would only add its start-up, and as Tune trials elsewhere."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from joblib import cpu_count

from wisemae_ray.config.root import Config
from wisemae_ray.console import Advance, progress
from wisemae_ray.runtime.cluster import connect, local_device, uses_cluster
from wisemae_ray.runtime.trials import fair_share, run_trials

Call = Callable[[str, int], Any]  # Takes the device and a number of threads. It may be a generator, as in `run_trials`.


def run_calls(
    calls: Sequence[Call], config: Config, description: str, *, wants_gpu: bool, brief: bool, memory_bytes: int = 0
) -> list[Any]:
    """Return each call's result or exception. On one machine, a lone call and `brief` ones need no Ray."""
    if not calls:
        return []
    if not uses_cluster() and (brief or len(calls) == 1):
        device = local_device(config) if wants_gpu else "cpu"
        with progress(description, len(calls)) as advance:
            return [_run_here(call, device, advance) for call in calls]
    hardware = connect(config, wants_gpu)
    resources = fair_share(hardware, len(calls), config.workers, memory_bytes if hardware.device == "cpu" else 0)
    bound = [partial(call, hardware.device, max(1, int(resources["CPU"]))) for call in calls]
    return run_trials(bound, config, description, resources)


def _run_here(call: Call, device: str, advance: Advance) -> Any:
    done = 0.0
    try:
        outcome = call(device, cpu_count())
        while isinstance(outcome, Generator):
            share = next(outcome)
            advance(share - done)
            done = share
        return outcome
    except StopIteration as end:
        return end.value
    except Exception as error:
        return error
    finally:
        advance(1 - done)
