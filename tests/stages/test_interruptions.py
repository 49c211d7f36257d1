import json
import os
import signal

import pandas as pd
import pytest
from safetensors.numpy import load_file

from tests.commands import DEMO_SETTINGS, Wisemae, flags, stamps, wisemae
from tests.servers import wait_until

pytestmark = pytest.mark.slow

TRAINING = {"pretrain.max_steps": 150, "pretrain.checkpoint_every": 20}


def arguments(command, drawn, out, **more):
    return [command, "--config", DEMO_SETTINGS, *flags(drawn | TRAINING | {"out": out} | more)]


def step(out):
    return max((json.loads(path.read_text())["step"] for path in out.glob("encoders/*/progress.json")), default=0)


def has_checkpoint(out):
    return any(out.glob("encoders/*/checkpoints/**/*.safetensors"))


def weights(encoder):
    return {name: value.tobytes() for name, value in load_file(encoder / "model/model.safetensors").items()}


@pytest.fixture(scope="module")
def unbroken(drawn, tmp_path_factory):
    return wisemae(*arguments("pretrain", drawn, tmp_path_factory.mktemp("unbroken"), workers=2)).result


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_run_stopped_in_every_stage_leaves_no_process_and_loses_nothing(drawn, tmp_path, unbroken, stop):
    command = arguments("run", drawn, tmp_path, workers=2)
    stages = [
        lambda: any(tmp_path.glob("tiles/*/ledger/*.json")),
        lambda: has_checkpoint(tmp_path),
        lambda: any(tmp_path.glob("features/*/ledger/*.json")),
        lambda: any(tmp_path.glob("mil/*/settings.json")),
    ]
    for has_begun in stages:
        run = Wisemae(*command)
        wait_until(has_begun, 300, "the stage")
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
        run.finish(90)
        if stop == signal.SIGINT:
            assert (run.returncode, "Traceback" in run.err) == (130, False), run.err
        wait_until(lambda run=run: not run.processes(), 3 if stop == signal.SIGINT else 90, "all processes to end")
    kept = stamps(tmp_path, "tiles/*/shards/*") | stamps(tmp_path, "features/*/*.h5")

    assert wisemae(*command).returncode == 0
    encoder = tmp_path / "encoders" / unbroken.name
    assert weights(encoder) == weights(unbroken)
    assert pd.read_csv(encoder / "history.csv").loss.equals(pd.read_csv(unbroken / "history.csv").loss)
    assert kept.items() <= stamps(tmp_path).items()


def test_a_killed_worker_is_replaced_and_training_ends_as_if_unbroken(drawn, tmp_path, unbroken):
    run = Wisemae(*arguments("pretrain", drawn, tmp_path, workers=2))
    wait_until(lambda: has_checkpoint(tmp_path), 300, "a checkpoint")
    workers = [process for process in run.processes() if "RayTrainWorker" in " ".join(process.info["cmdline"])]
    assert len(workers) == 2
    workers[1].kill()

    assert weights(run.finish().result) == weights(unbroken)
    assert "worker was lost" in run.err


def test_training_goes_on_with_fewer_workers(drawn, tmp_path, unbroken):
    run = Wisemae(*arguments("pretrain", drawn, tmp_path, workers=2))
    wait_until(lambda: has_checkpoint(tmp_path), 300, "a checkpoint")
    run.kill()
    run.finish()

    resumed = wisemae(*arguments("pretrain", drawn, tmp_path, workers=1)).result

    ours, expected = (pd.read_csv(folder / "history.csv").loss for folder in (resumed, unbroken))
    assert ours[:20].equals(expected[:20])
    assert ours.tolist() == pytest.approx(expected.tolist(), rel=0.05)


def test_two_commands_on_one_workspace_train_once(drawn, tmp_path, unbroken):
    runs = [Wisemae(*arguments("pretrain", drawn, tmp_path, workers=2)) for _ in range(2)]

    assert [weights(run.finish().result) for run in runs] == [weights(unbroken)] * 2


def test_the_full_vit_base_takes_steps_on_two_workers(drawn, tmp_path):
    settings = {"out": tmp_path, "workers": 2, "pretrain.batch_size": 8, "pretrain.max_steps": 6}

    encoder = wisemae("pretrain", *flags(drawn | settings)).result

    loss = pd.read_csv(encoder / "history.csv").loss
    trained = load_file(encoder / "model/model.safetensors")
    assert sum(value.size for name, value in trained.items() if name != "pos_embed") == 85_647_360
    assert len(loss) == 6
    assert loss.iloc[-1] < loss.iloc[0]
