import os
import shutil
import signal

import pandas as pd
import psutil
import pytest
from safetensors.numpy import load_file

from tests.commands import BRIEF, BRIEF_FINETUNE, DEMO_SETTINGS, Wisemae, finished_work, flags, stamps, wisemae
from tests.servers import wait_until
from wisemae_ray.api import execute

pytestmark = pytest.mark.slow

TRAINING = {"pretrain.max_steps": 150, "pretrain.checkpoint_every": 20}
STOPS = pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])


def arguments(command, drawn, out, **more):
    return [command, "--config", DEMO_SETTINGS, *flags(drawn | TRAINING | {"out": out} | more)]


def has_checkpoint(out):
    return any(out.glob("encoders/*/checkpoints/**/*.safetensors"))


def weights(encoder):
    return {name: value.tobytes() for name, value in load_file(encoder / "model/model.safetensors").items()}


@pytest.fixture(scope="module")
def unbroken(drawn, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert wisemae(*arguments("mil", drawn, out, workers=2)).returncode == 0
    return next(out.glob("encoders/*"))


def predictions(out):
    return next(out.glob("mil/*/predictions.csv")).read_text()


def interrupt(run, stop, has_begun):
    wait_until(lambda: has_begun() or run.poll() is not None, 300, "the stage")
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
    run.finish(90)
    assert (run.returncode, "Traceback" in run.err) == (130 if stop == signal.SIGINT else -stop, False), run.err
    if stop == signal.SIGINT:
        wait_until(lambda: not run.processes(), 3, "all processes to end")


@STOPS
def test_a_run_stopped_in_every_stage_leaves_no_process_and_loses_nothing(drawn, tmp_path, unbroken, stop):
    command = arguments("run", drawn, tmp_path, workers=2)
    stages = [
        lambda: len(finished_work(tmp_path)) > 0,
        lambda: has_checkpoint(tmp_path),
        lambda: any(path.suffix == ".h5" for path in finished_work(tmp_path)),
        lambda: any(tmp_path.glob("mil/*/trials/**/*.json")),
    ]
    runs, kept = [], {}
    for has_begun in stages:
        runs.append(Wisemae(*command))
        interrupt(runs[-1], stop, has_begun)
        kept = finished_work(tmp_path) | kept
    assert not any(tmp_path.glob("mil/*/metrics.csv"))

    assert wisemae(*command).returncode == 0
    encoder = tmp_path / "encoders" / unbroken.name
    assert weights(encoder) == weights(unbroken)
    assert pd.read_csv(encoder / "history.csv").loss.equals(pd.read_csv(unbroken / "history.csv").loss)
    assert predictions(tmp_path) == predictions(unbroken.parents[1])
    assert kept.items() <= stamps(tmp_path).items()
    wait_until(lambda: not any(run.processes() for run in runs), 90, "all processes to end")


@STOPS
@pytest.mark.parametrize(
    ("command", "settings", "sign", "made"),
    [
        ("qc", {}, "qc/*/previews/*", "qc.csv"),
        ("probe", {}, "probes/*/settings.json", "predictions.csv"),
        ("finetune", BRIEF_FINETUNE | {"finetune.seeds": 3}, "finetunes/*/runs/*/predictions.csv", "predictions.csv"),
        ("sweep", {"sweep.grid": "{mil.epochs: [20, 21]}", "mil.seeds": 2}, "mil/*/trials/**/*.json", "results.csv"),
        ("predict", {}, "features/predict-*/*.h5", "predictions.csv"),
        ("export", {"to": "clam"}, "exports/*/settings.json", "pt_files/*"),
        ("export", {"to": "stamp"}, "exports/*/settings.json", "features/*"),
    ],
)
def test_any_other_command_goes_on_from_where_it_was_stopped(finished, tmp_path, command, settings, sign, made, stop):
    model = shutil.move(finished.mil, tmp_path / "model")
    other = shutil.copytree(finished.out, tmp_path / "unbroken")
    line = [command, *finished.arguments, *flags(settings | {"model": model})]

    interrupt(Wisemae(*line), stop, lambda: any(finished.out.glob(sign)))
    kept = finished_work(finished.out)
    resumed, expected = (
        execute(command, finished.config, settings, model=model, out=out).path for out in (finished.out, other)
    )

    ours, theirs = ({path.name: path.read_bytes() for path in folder.glob(made)} for folder in (resumed, expected))
    assert ours == theirs != {}
    assert kept.items() <= stamps(finished.out).items()


@STOPS
def test_a_stopped_report_leaves_the_old_page(finished, stop):
    (finished.out / "report.html").write_text("the old page")
    run = Wisemae("report", "--out", finished.out)

    interrupt(run, stop, lambda: any("matplotlib" in part.path for part in psutil.Process(run.pid).memory_maps()))

    assert (finished.out / "report.html").read_text() == "the old page"
    assert "Test AUC" in execute("report", out=finished.out).path.read_text()


@pytest.mark.parametrize(
    ("command", "settings"), [("run", {}), ("sweep", {"sweep.grid": "{pretrain.mask_ratio: [0.6, 0.75]}"})]
)
def test_one_core_is_enough(drawn, tmp_path, command, settings):
    core = str(min(os.sched_getaffinity(0)))

    run = wisemae(*arguments(command, drawn, tmp_path, **BRIEF | settings), prefix=["taskset", "-c", core])

    assert len(list(tmp_path.glob("mil/*/metrics.csv"))) == 1 + len(settings), run.err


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


def test_two_commands_on_one_workspace_do_the_long_work_once(drawn, tmp_path, unbroken):
    runs = [Wisemae(*arguments("run", drawn, tmp_path, workers=2)) for _ in range(2)]

    assert len({run.finish().result for run in runs}) == 1
    said = "".join(run.err for run in runs)
    assert [said.count(words) for words in ("tiles: 20 slides in", "features: 20 slides in")] == [1, 1]
    assert len(list(tmp_path.glob("encoders/*/tensorboard/*"))) == 1  # Each start of a training adds one.
    assert weights(tmp_path / "encoders" / unbroken.name) == weights(unbroken)
    assert predictions(tmp_path) == predictions(unbroken.parents[1])


@pytest.mark.parametrize(
    ("command", "settings", "made"), [("qc", {}, "qc.csv"), ("export", {"to": "stamp"}, "features/*")]
)
def test_two_of_a_brief_command_at_once_give_what_one_gives(finished, tmp_path, command, settings, made):
    alone = execute(command, finished.config, settings, out=shutil.copytree(finished.out, tmp_path / "alone")).path
    runs = [Wisemae(command, *finished.arguments, *flags(settings)) for _ in range(2)]

    (together,) = {run.finish().result for run in runs}

    ours, theirs = ({path.name: path.read_bytes() for path in folder.glob(made)} for folder in (together, alone))
    assert ours == theirs != {}


def test_the_full_vit_base_takes_steps_on_two_workers(drawn, tmp_path):
    settings = {"out": tmp_path, "workers": 2, "pretrain.batch_size": 8, "pretrain.max_steps": 6}

    encoder = wisemae("pretrain", *flags(drawn | settings)).result

    loss = pd.read_csv(encoder / "history.csv").loss
    trained = load_file(encoder / "model/model.safetensors")
    assert sum(value.size for name, value in trained.items() if name != "pos_embed") == 85_647_360
    assert len(loss) == 6
    assert loss.iloc[-1] < loss.iloc[0]
