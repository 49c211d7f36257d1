import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.pretraining.fused_check import loss_error, outputs_and_gradients, random_transformer, worst_error
from tests.pretraining.helpers import CPU, interrupt, job_in, losses_of, run_with
from wisemae_ray.pretraining.architecture import Stack
from wisemae_ray.pretraining.checkpoints import all_finite, load_latest
from wisemae_ray.pretraining.job import DivergedError
from wisemae_ray.pretraining.loop import pretrain
from wisemae_ray.pretraining.team import Team

pytest.importorskip("triton")

GPU = torch.device("cuda", 0)


def test_the_kernels_equal_the_plain_layers_in_tritons_interpreter():
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.pretraining.fused_check"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        text=True,
    )

    errors = [float(line.split()[0]) for line in printed.splitlines()]
    assert len(errors) == 5 and max(errors) < 5e-4, printed


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stack", "skipped"),
    [(Stack(depth=5, width=768, heads=12, tokens=50), 0), (Stack(depth=2, width=512, heads=16, tokens=197), 50)],
)
def test_recorded_blocks_are_as_close_to_float32_as_autocast_is(stack, skipped):
    from wisemae_ray.pretraining.fused.recording import record

    transformer = random_transformer(stack, skipped).to(GPU)
    recorded = record(transformer, tiles=16)
    for tiles in (16, 13):
        tokens = torch.randn(tiles, stack.tokens, stack.width, device=GPU).bfloat16()
        expected = outputs_and_gradients(transformer, transformer.transform, tokens)
        plain = outputs_and_gradients(
            transformer, torch.autocast("cuda", torch.bfloat16)(transformer.transform), tokens
        )

        fused = outputs_and_gradients(transformer, recorded, tokens)

        assert worst_error(fused, expected)[0] < 1.5 * worst_error(plain, expected)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("norm_pix", [False, True])
def test_the_fused_loss_equals_the_plain_one(norm_pix):
    assert loss_error(norm_pix, GPU, torch.bfloat16)[0] < 1e-3


@pytest.fixture
def nccl_group(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    monkeypatch.setattr(Team, "current", lambda: Team(0, 1, distributed=True))  # So that one GPU can test DDP.
    yield
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize(("objective", "micro_batch"), [("mae", 5), ("contrastive", 3), ("gcmae", None)])
def test_a_resumed_run_under_nccl_follows_the_cpus_curve(
    tmp_path, shards, monkeypatch, request, objective, micro_batch
):
    common = {"objective": objective, "batch_size": 13, "depth": 5, "lr": 1e-3}
    on_cpu = job_in(tmp_path / "cpu", shards, **common)
    on_gpu = job_in(tmp_path / "gpu", shards, precision="auto", micro_batch=micro_batch, **common)
    pretrain(on_cpu, CPU, threads=1)
    request.getfixturevalue("nccl_group")
    interrupt(on_gpu, monkeypatch, at=7, device=GPU)
    taken = []

    run_with(on_gpu, monkeypatch, lambda _, step: taken.append(step), GPU)

    assert taken[0] == 5
    np.testing.assert_allclose(losses_of(on_gpu), losses_of(on_cpu), rtol=0.02)


@pytest.mark.gpu
def test_divergence_found_late_on_a_gpu_keeps_the_last_good_checkpoint(tmp_path, shards, monkeypatch):
    def spoil(trainer, step):
        if step == 7:
            trainer.objective.autoencoder.decoder.mask_token.data.fill_(torch.nan)

    job = job_in(tmp_path, shards, checkpoint_every=1)
    with pytest.raises(DivergedError, match="step 7"):
        run_with(job, monkeypatch, spoil, GPU)

    checkpoint = load_latest(job.folder)
    assert len(checkpoint["history"]) == 6 and all_finite(checkpoint)
