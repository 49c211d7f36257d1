"""Runs pretrainings as the workers of a gloo group, which meet through a file and talk over loopback."""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

from wisemae_ray.pretraining.job import DivergedError
from wisemae_ray.pretraining.loop import pretrain
from wisemae_ray.pretraining.trainer import Trainer

DIVERGED = 7


def run_workers(jobs, count, kill=None, timeout_s=300):
    """Return the workers' exit codes. `kill` is (rank, "step" or "checkpoint", number): where a worker gets SIGKILL."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        workers = [context.Process(target=_work, args=(jobs, rank, count, folder, kill)) for rank in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(timeout_s)
        codes = [worker.exitcode for worker in workers]
        for worker in workers:
            worker.kill()
    return codes


def _work(jobs, rank, count, folder, kill):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", count), rank=rank, world_size=count)
    if kill and kill[0] == rank:
        _arrange_death(*kill[1:])
    try:
        for job in jobs:
            pretrain(job, torch.device("cpu"), threads=1)
    except DivergedError:
        raise SystemExit(DIVERGED) from None
    dist.barrier()


def _arrange_death(during, number):
    step, save_file = Trainer.step, safetensors.torch.save_file

    def step_or_die(trainer, batch, lr):
        if during == "step" and batch.step + 1 == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(trainer, batch, lr)

    def save_or_die(state, path, metadata):
        save_file(state, path, metadata)
        if during == "checkpoint" and len(state["history"]) == number:
            os.truncate(path, Path(path).stat().st_size // 2)
            Path(path).with_name(".tmpA1b2C3").touch()  # As safetensors leaves it.
            os.kill(os.getpid(), signal.SIGKILL)

    Trainer.step, safetensors.torch.save_file = step_or_die, save_or_die
