"""All that we use of Ray's private parts, for want of a public call. tests/runtime checks each against a new Ray."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

from wisemae_ray.console import log
from wisemae_ray.runtime.capacity import NO_LIMIT, NodeGroup, Resources


def stay_on_this_machine() -> None:
    """Ray reads these from the environment once, and a notebook may have imported it before they were set."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


@contextmanager
def lean_node(workers_home: str) -> Iterator[None]:
    """Have `ray.init` start no autoscaler, which one machine has no use for, and give the workers their own HOME.

    A runtime_env could set HOME too, but then Ray starts Python twice for each worker, and wastes those it has ready.
    """
    from ray._private.node import Node

    original = Node.start_raylet

    def start_raylet(*arguments: Any, **options: Any) -> None:
        nodes_home, os.environ["HOME"] = os.environ["HOME"], workers_home
        try:
            original(*arguments, **options)
        finally:
            os.environ["HOME"] = nodes_home

    with patch.multiple(Node, start_monitor=lambda _: None, start_raylet=start_raylet):
        yield


def divert_worker_output(take: Callable[[dict[str, Any]], bool]) -> None:
    """Offer each batch of the workers' lines, and Ray's notices of their deaths. What is not taken is printed."""
    from ray._private import worker

    original = getattr(worker.print_worker_logs, "original", worker.print_worker_logs)

    def diverted(batch: dict[str, Any], *arguments: Any) -> None:
        if not take(batch):
            original(batch, *arguments)

    diverted.original = original  # type: ignore[attr-defined]
    worker.print_worker_logs = diverted  # type: ignore[assignment]


def free_by_node() -> dict[str, Resources]:
    from ray._private import state

    return dict(state.available_resources_per_node())


def has_live_actor(name: str) -> bool:
    """The public state API needs the dashboard."""
    import ray
    from ray._private import state

    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    return any(name in actor["ActorClassName"] for actor in state.actors(None, job, "ALIVE").values())


def startable_groups() -> list[NodeGroup] | None:
    """Return the node groups of the cluster's autoscaler, or None if it has none or they cannot be learnt."""
    from ray._private.state import state

    # Hosted services report them to Ray. Ray's own autoscalers do not, so we read what they read.
    if (reported := state.get_cluster_config()) and (kinds := reported.node_group_configs):
        return [NodeGroup(dict(kind.resources), kind.max_count % NO_LIMIT) for kind in kinds if kind.max_count]
    left_by_ray_up = Path.home() / "ray_bootstrap_config.yaml"
    return groups_in(_kuberay_settings() or (left_by_ray_up.exists() and yaml.safe_load(left_by_ray_up.read_bytes())))


def groups_in(settings: Any) -> list[NodeGroup] | None:
    kinds = (settings or {}).get("available_node_types", {}).values()
    groups = [NodeGroup(kind.get("resources", {}), kind.get("max_workers", NO_LIMIT)) for kind in kinds]
    startable = [group for group in groups if group.most]
    return startable if groups and all(group.resources for group in startable) else None


def _kuberay_settings() -> dict[str, Any] | None:
    """KubeRay sets these variables in its pods, and lets the head of an autoscaling cluster read its RayCluster."""
    name, namespace = os.environ.get("RAY_CLUSTER_NAME"), os.environ.get("RAY_CLUSTER_NAMESPACE")
    if not (name and namespace and "KUBERNETES_SERVICE_HOST" in os.environ):
        return None
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    try:
        return _derive_autoscaling_config_from_ray_cr(KubernetesHttpApiClient(namespace).get(f"rayclusters/{name}"))
    except (OSError, ValueError, KeyError) as error:
        log.info("The RayCluster's groups cannot be read (%s), so only nodes that are up count.", error, exc_info=True)
        return None


def hold_to_pool(dataset: Any, actors: int, on_step: Callable[[], None]) -> None:
    """Keep Ray Data from asking the autoscaler for more than a fixed pool can use. `on_step` may end the dataset."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class Callback(ExecutionCallback):
        def before_execution_starts(self, executor: Any) -> None:
            scaler = executor._cluster_autoscaler
            send = scaler._send_resource_request
            scaler._send_resource_request = lambda requests: send(requests and requests[:actors])

        def on_execution_step(self, executor: Any) -> None:
            on_step()

    dataset.context.custom_execution_callback_classes.append(Callback)


def kill_trials(trials: Iterable[Any]) -> None:
    """Tune would wait for each trial's step to end, which can take minutes."""
    import ray

    for trial in trials:
        if actor := trial.temporary_state.ray_actor:
            ray.kill(actor)


def drop_dashboard_callback(trainer: Any) -> None:
    """Looking for the dashboard, which an embedded Ray lacks, this cleaner holds up the end of a run by 12 s."""
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    kept = [one for one in trainer._create_default_callbacks() if not isinstance(one, PlacementGroupCleanerCallback)]
    trainer._create_default_callbacks = lambda: kept


def found_no_room(error: Exception) -> bool:
    """Tell that a trainer gave up because its workers were not placed in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)
