"""Drivers for a cluster whose node only claims its GPUs. The stages schedule as ever, and the work notes where it ran.

python -m tests.cluster.scenes NAME OUT    prints the scene's result as JSON
"""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import ray

from wisemae_ray import load_config
from wisemae_ray.cohort.synthetic import draw_cohort
from wisemae_ray.pretraining.job import PretrainJob
from wisemae_ray.runtime import cluster
from wisemae_ray.runtime.slide_pool import PoolShape, SlideJob, process_slides
from wisemae_ray.runtime.trials import run_trials
from wisemae_ray.slides.survey import survey
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.keys import Result
from wisemae_ray.workspace.ledger import SlideOutcome


@contextmanager
def holding(**resources):
    """As another job or a notebook does."""
    holder = ray.remote(type("Holder", (), {})).options(**resources).remote()
    ray.get(holder.__ray_ready__.remote())
    yield holder
    ray.kill(holder)


def note_gpus(folder, *_):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, str(os.getpid())).write_text(str(ray.get_gpu_ids()))


def noted_gpus(folder):
    return sorted(path.read_text() for path in Path(folder).iterdir())


def pretrain(out, name, **settings):
    config = load_config(out=out, **settings)
    cluster.connect(config)
    from ray.train.torch import TorchConfig

    from wisemae_ray.runtime import trainers

    trainers._tcp_rendezvous = partial(TorchConfig, backend="gloo")
    trainers._worker = lambda _: note_gpus(f"{out}/{name}")
    result = Result(as_path(out), "encoders", name, {})
    job = PretrainJob(config.pretrain, 0, (), (), result.folder, 224, None)
    assert not (failures := trainers.train_all(config, [trainers.Pretraining(result, job, 10_000)])), failures
    return noted_gpus(f"{out}/{name}")


def pretrain_on_what_is_free(out):
    alone = pretrain(out, "alone")
    with holding(num_cpus=1, num_gpus=2):
        return alone, pretrain(out, "beside")


class NotesGpus:
    """Each slide lasts until the file `go` exists."""

    def __init__(self, out):
        self.out = out

    def outputs(self, slide_id):
        return []

    def prepare(self, device):
        note_gpus(f"{self.out}/gpus")

    def __call__(self, source, folder, threads, heartbeat):
        while not Path(self.out, "go").exists():
            time.sleep(0.1)
        return SlideOutcome(tiles=1, mpp=0.25, enlarged=False, width_px=1, height_px=1)


def slide_pool(out, workers):
    slides, _ = draw_cohort(Path(out, "cohort"))
    sources = {one.slide_id: one for one in survey({path.stem: as_path(path) for path in slides.iterdir()}, {}, None)}
    shape = PoolShape(wants_gpu=True, actors_per_gpu=2, most_actors_per_node=4)
    result = Result(as_path(out), "features", "noted", {})
    config = load_config(out=out, workers=workers)
    return process_slides(
        SlideJob(config=config, result=result, sources=sources, work=NotesGpus(out), shape=shape), len
    )


def embed(out):
    """Return the GPUs of four actors, and the most that the autoscaler was asked for."""
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray.experimental.internal_kv import _internal_kv_get

    asked = []

    def watch():
        while len(list(Path(out).glob("gpus/*"))) < 4:
            time.sleep(1)
        for _ in range(25):  # Ray Data asks every ten seconds.
            requests = json.loads(_internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL) or "[]")
            asked.append(sum(request.get("GPU", 0) for request in requests))
            time.sleep(1)
        Path(out, "go").touch()

    cluster.connect(load_config(out=out))
    threading.Thread(target=watch, daemon=True).start()
    slide_pool(out, workers=4)
    return noted_gpus(f"{out}/gpus"), max(asked)


def trials_wait_their_turn(out):
    config = load_config(out=out, device="cpu")
    cluster.connect(config)
    with holding(num_cpus=1):
        beside = run_trials([partial(str, "beside")], config, "Trials")
        with holding(num_cpus=1) as holder:
            threading.Timer(10, ray.kill, [holder]).start()
            return beside + run_trials([partial(str, "after")], config, "Trials")


def lose_the_last_node(out, stage):
    """The test ends the node once `gpus` exists."""
    cluster._PATIENCE_S = cluster._WAITING_MESSAGE_EVERY_S = 5
    work = NotesGpus(out)
    try:
        if stage == "pool":
            slide_pool(out, workers=1)
        else:
            run_trials([lambda: work.prepare("cuda") or work(*range(4))], load_config(out=out), "Trials")
    except Exception as error:
        return type(error).__name__, str(error)


def devices(out):
    """Return what `auto` is as the autoscaler's groups change, and what `cuda` meets without one that has GPUs."""
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    def report(**resources):
        groups = ClusterConfig(node_group_configs=[{"name": "workers", "resources": resources, "max_count": -1}])
        ray._private.worker.global_worker.gcs_client.report_cluster_config(groups.SerializeToString())

    config = load_config(out=out)
    found = [cluster.resolve_device(config)]
    for resources in ({"CPU": 8}, {"CPU": 8, "GPU": 1}, {"CPU": 8}):
        report(**resources)
        found.append(cluster.resolve_device(config))
        cluster.forget_device()
        found.append(cluster.resolve_device(config))
    try:
        cluster.connect(load_config(out=out, device="cuda"))
    except Exception as error:
        return found, type(error).__name__, str(error)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    cluster.disconnect()
