import signal
import sys

import numpy as np
import pytest

from tests.pretraining.helpers import (
    CPU,
    LIKE_DINOV2,
    ROBUST,
    assert_same_run,
    checkpoints_of,
    drawn_shards,
    job_in,
    losses_of,
    saved_vit,
)
from tests.pretraining.worker import DIVERGED, run_workers
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.pretraining.job import PretrainJob, is_finished
from wisemae_ray.pretraining.loop import pretrain
from wisemae_ray.workspace.files import as_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.mark.parametrize("workers", [2, 3])
def test_any_number_of_workers_gives_one_workers_loss_curve(tmp_path, shards, workers):
    variants = [
        {"batch_size": 13, "micro_batch": 3},
        {"objective": "contrastive", "batch_size": 24},  # Whole groups on each worker.
        {"objective": "contrastive", "batch_size": 13, "contrastive_group": 128},
        {"objective": "gcmae", "micro_batch": 4},
        {**ROBUST, "batch_size": 13},
        {**ROBUST, "optimiser": "adamw", "init": saved_vit(tmp_path / "start", **LIKE_DINOV2), "lora_rank": 2},
    ]
    shared = [job_in(tmp_path / f"shared{n}", shards, **changes) for n, changes in enumerate(variants)]

    assert run_workers(shared, workers) == [0] * workers

    for n, changes in enumerate(variants):
        alone = job_in(tmp_path / f"alone{n}", shards, **changes | {"micro_batch": None})
        pretrain(alone, CPU, threads=1)
        np.testing.assert_allclose(losses_of(shared[n]), losses_of(alone), rtol=2e-4)


@pytest.mark.parametrize(
    ("workers", "kill", "objective"),
    [(1, (0, "checkpoint", 8), "contrastive"), (2, (1, "step", 11), "gcmae"), (3, (0, "step", 11), "mae")],
)
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, shards, workers, kill, objective):
    unbroken, broken = (job_in(tmp_path / name, shards, objective=objective, precision="auto") for name in "ab")
    assert run_workers([broken], workers, kill)[kill[0]] == -signal.SIGKILL
    assert not is_finished(broken.folder)

    # The fourth step would be fatal, so the run did not start again from the first.
    assert run_workers([broken], workers, kill=(0, "step", 4)) == [0] * workers

    run_workers([unbroken], workers)
    assert_same_run(broken, unbroken)
    assert checkpoints_of(broken) == ["step-00000012.safetensors"]


def test_a_run_resumes_on_another_number_of_workers(tmp_path, shards):
    unbroken, broken = (job_in(tmp_path / name, shards, objective="gcmae") for name in "ab")
    pretrain(unbroken, CPU, threads=1)
    run_workers([broken], 2, kill=(0, "step", 11))

    assert run_workers([broken], 3, kill=(0, "step", 4)) == [0, 0, 0]

    np.testing.assert_allclose(losses_of(broken), losses_of(unbroken), rtol=2e-4)


def test_workers_agree_on_the_steps_that_a_budget_buys(tmp_path, shards):
    timed = job_in(tmp_path / "timed", shards, hours=0.5 / 3600, checkpoint_every=1000)

    assert run_workers([timed], 2, timeout_s=60) == [0, 0]

    pretrain(counted := job_in(tmp_path / "counted", shards, max_steps=len(losses_of(timed))), CPU, threads=1)
    np.testing.assert_allclose(losses_of(timed), losses_of(counted), rtol=5e-3)


def test_a_non_finite_loss_stops_every_worker(tmp_path, shards):
    assert run_workers([job_in(tmp_path, shards, lr=1e12)], 2, timeout_s=60) == [DIVERGED, DIVERGED]


@pytest.mark.slow
def test_the_full_vit_base_takes_steps_on_two_workers(tmp_path):
    shards = drawn_shards(tmp_path, [4, 4], px=224)
    job = PretrainJob(PretrainSettings(batch_size=8, max_steps=4), 0, shards, (), as_path(tmp_path), 224, 0.25)

    assert run_workers([job], 2) == [0, 0]

    assert losses_of(job)[-1] < 0.9 * losses_of(job)[0]
