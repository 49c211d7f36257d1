"""`pretrain.hours`, on a clock that only steps advance."""

import re
from types import SimpleNamespace

import pytest
from joblib import cpu_count

import wisemae_ray
from tests.pretraining.helpers import CPU, assert_same_run, job_in, losses_of, run_with
from tests.stages.test_probe import draw_tiles
from wisemae_ray.commands.inspection import describe_plan
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining import budget
from wisemae_ray.pretraining.loop import pretrain


def run_at(seconds_a_step, job, monkeypatch, stop_at=None):
    """Return the time that all steps took. The very first is five times as slow as the others."""
    clock = [0.0]

    def tick(_, step):
        clock[0] += seconds_a_step * (1 if clock[0] else 5)
        if step == stop_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    run_with(job, monkeypatch, tick)
    return clock[0]


@pytest.mark.parametrize("recipe", [{"objective": "gcmae"}, {"objective": "invariance", "optimiser": "muon"}])
def test_the_budget_is_used_and_the_run_is_that_of_as_many_steps(tmp_path, shards, monkeypatch, recipe):
    timed = job_in(tmp_path / "timed", shards, hours=0.01, epochs=1, **recipe)

    assert 0.9 * 36 < run_at(1, timed, monkeypatch) <= 36

    counted = job_in(tmp_path / "counted", shards, max_steps=len(losses_of(timed)), **recipe)
    pretrain(counted, CPU, threads=1)
    assert_same_run(timed, counted)


def test_a_run_resumed_at_another_speed_keeps_its_steps(tmp_path, shards, monkeypatch):
    unbroken, broken = (job_in(tmp_path / name, shards, hours=0.01) for name in "ab")
    run_at(1, unbroken, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run_at(1, broken, monkeypatch, stop_at=14)

    run_at(0.1, broken, monkeypatch)

    assert_same_run(broken, unbroken)


def test_a_budget_below_one_step_takes_one_and_says_so(tmp_path, shards, monkeypatch, warned):
    run_at(100, job := job_in(tmp_path, shards, hours=0.01), monkeypatch)

    assert len(losses_of(job)) == 1
    assert ["allows only 1," in text for text in warned] == [True]


def test_the_plan_costs_the_budget_whatever_the_steps_are_and_refuses_days_on_cpus(tmp_path, monkeypatch):
    def plan(*sources, **settings):
        return describe_plan(wisemae_ray.load_config(*sources, folders, **settings))

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    folders = {"tile_folder": draw_tiles(tmp_path / "tiles", 10), "out": tmp_path / "runs"}
    plans = [plan("cpu", pretrain=own) for own in ({"hours": 2}, {"hours": 2, "max_steps": 5}, {"hours": 3}, {})]

    assert f"or 2 hours on these {cpu_count()} cores" in plans[0]
    assert "8 GPU hours" in plan(pretrain={"hours": 8}, device="cuda")
    keys = [re.search(r"encoders/\S+", text)[0] for text in plans]
    assert keys[0] == keys[1] and len(set(keys)) == 3
    with pytest.raises(InputError, match=r"about 2\.0 days"):
        wisemae_ray.pretrain("cpu", **folders, pretrain={"hours": 48})
