"""The classifiers on a real embedded Ray, which these tests share."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest

from tests.classifiers.planted import feature_set, plant, run_here, write_bag
from wisemae_ray.config.mil import MilSettings
from wisemae_ray.config.root import Config
from wisemae_ray.errors import InputError
from wisemae_ray.runtime import cluster
from wisemae_ray.runtime.trials import run_trials
from wisemae_ray.stages.mil import MilJob, classify, mil_result
from wisemae_ray.workspace.files import as_path, read_table

QUICK = MilSettings(seeds=2, epochs=3, lr=2e-3)


@pytest.fixture(scope="module", autouse=True)
def one_ray(s3_server):
    """Workers learn the S3 server's address from the environment that Ray starts in."""
    cluster.disconnect()
    cluster.connect(Config(device="cpu"))
    yield
    cluster.disconnect()


def job_of(out, splits, features, settings=QUICK):
    config = Config(out=str(out), device="cpu", mil=settings)
    return MilJob(config=config, splits=splits, features=features, remarks={})


def test_jobs_run_quietly_and_alone_in_a_folder_or_a_bucket_and_are_not_redone(tmp_path, s3_bucket, capfd, monkeypatch):
    splits, features, _ = plant(tmp_path, slides=(8, 4, 4))
    files = features[0][0].files
    write_bag(tmp_path / "nan.h5", np.full((2, 16), np.nan, np.float32))
    remote = {slide_id: as_path(s3_bucket) / path.name for slide_id, path in files.items()}
    for slide_id, path in remote.items():
        path.write_bytes(files[slide_id].read_bytes())
    jobs = [
        job_of(tmp_path / "out", splits, {0: [feature_set(files | {"0003": tmp_path / "nan.h5"})]}),
        job_of(tmp_path / "out", splits, features),
        job_of(f"{s3_bucket}/out", splits, {0: [feature_set(remote)]}),
    ]

    failure, local, in_bucket = classify(jobs)

    assert isinstance(failure, InputError)
    assert "nan.h5 holds features that are NaN" in str(failure)
    printed = capfd.readouterr()
    assert not printed.out
    assert not [line for line in printed.err.splitlines() if not line.startswith("Training classifiers")]
    expected = read_table(run_here(tmp_path / "here", QUICK, splits, features) / "predictions.csv").filter(like="prob_")
    for folder in (local, in_bucket):
        np.testing.assert_allclose(read_table(folder / "predictions.csv").filter(like="prob_"), expected, atol=1e-5)

    # As after a kill between the last trial and the last table.
    metrics = (local / "metrics.csv").read_bytes()
    (local / "metrics.csv").unlink()
    monkeypatch.setattr("wisemae_ray.stages.mil.connect", None)
    assert classify(jobs[1:]) == [local, in_bucket]
    assert (local / "metrics.csv").read_bytes() == metrics


def test_the_key_follows_labels_and_features_but_not_order_or_place(tmp_path):
    splits, features, _ = plant(tmp_path, slides=(4, 2, 2))
    key = mil_result(job_of("a", splits, features)).key
    replaced = {0: [feature_set(features[0][0].files | {"0001": features[0][0].files["0002"]})]}
    assert mil_result(job_of("b", splits[::-1], features)).key == key
    assert mil_result(job_of("a", splits.assign(label=np.roll(splits.label, 1)), features)).key != key
    assert mil_result(job_of("a", splits, replaced)).key != key


def test_planning_imports_nothing_heavy():
    code = "import sys, wisemae_ray.stages.mil; print({'torch', 'ray', 'sklearn', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_trials_reuse_their_process_and_return_results_and_exceptions_in_order(tmp_path):
    def in_steps():
        yield 0.5
        return "stepped"

    calls = [os.getpid, partial(int, "x"), in_steps, os.getpid]
    first, error, stepped, last = run_trials(calls, Config(out=str(tmp_path), device="cpu", workers=1), "Trials")
    assert first == last != os.getpid()
    assert isinstance(error, ValueError)
    assert stepped == "stepped"


@pytest.mark.slow
def test_a_trial_whose_process_dies_is_retried_and_then_fails_alone(tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return "recovered"

    calls = [die_once, partial(os._exit, 1), partial(str, "fine")]
    recovered, dead, fine = run_trials(calls, Config(out=str(tmp_path), device="cpu"), "Trials")
    assert (recovered, fine) == ("recovered", "fine")
    assert "process died 3 times" in str(dead)


@pytest.mark.slow
def test_ctrl_c_passes_through_and_frees_the_workers(tmp_path):
    driver = os.getpid()

    def interrupt_and_go_on():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(driver, signal.SIGINT)
        time.sleep(600)

    config = Config(out=str(tmp_path), device="cpu")
    handler, started = signal.getsignal(signal.SIGINT), time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        run_trials([interrupt_and_go_on], config, "Trials")
    print("interrupted after", time.monotonic() - started)
    assert signal.getsignal(signal.SIGINT) is handler
    # The interrupted trial held every core.
    assert run_trials([partial(str, "next")], config, "Trials") == ["next"]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
