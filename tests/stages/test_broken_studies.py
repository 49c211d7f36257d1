"""A study of several targets and an external cohort, trained in stacks: killed, out of disk, and run twice at once."""

import shutil
import signal

import pytest
import yaml

import wisemae_ray
from tests.commands import Wisemae, finished_work, stamps
from tests.stages.test_disks import fill, mount, small_disk  # noqa: F401
from tests.stages.test_interruptions import interrupt
from tests.stages.test_studies import QUESTIONS, hospital
from tests.viewer.conftest import serve  # noqa: F401
from wisemae_ray.errors import StorageError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    home, away = (
        {name: str(path) for name, path in hospital(folder, *cohort).items()}
        for cohort in [("home", 60, 0), ("away", 20, 1)]
    )
    more = {"covariates": ["age"], "subgroups": ["sex"], "split": {"folds": 2}, "mil": {"seeds": 2}, "device": "cpu"}
    (folder / "study.yaml").write_text(yaml.safe_dump(home | QUESTIONS | more | {"external": away}))
    return folder / "study.yaml"


def tables(result):
    return {path.name: path.read_text() for path in result.glob("*.csv")}


@pytest.fixture(scope="module")
def unbroken(settings):
    return wisemae_ray.mil(settings, out=settings.parent / "runs")


@pytest.mark.parametrize("sign", ["trials/**/*.json", "models/*/*.safetensors", "predictions.csv"])
def test_a_killed_study_can_be_viewed_and_ends_as_if_unbroken(settings, unbroken, tmp_path, serve, sign):  # noqa: F811
    run = Wisemae("run", "--config", settings, "--out", tmp_path)
    interrupt(run, signal.SIGKILL, lambda: any(tmp_path.glob(f"mil/*/{sign}")))
    kept = finished_work(tmp_path)

    assert serve(tmp_path).request("0/table")[0] == 200
    assert tables(wisemae_ray.mil(settings, out=tmp_path)) == tables(unbroken)
    assert kept.items() <= stamps(tmp_path).items()


def test_two_commands_at_once_give_the_same_study(settings, unbroken, tmp_path):
    runs = [Wisemae("mil", "--config", settings, "--out", tmp_path) for _ in range(2)]

    (result,) = {run.finish().result for run in runs}

    assert tables(result) == tables(unbroken)


@pytest.mark.parametrize("share", [0.2, 0.7, 0.97])
def test_a_study_that_fills_its_disk_can_be_viewed_and_goes_on(settings, unbroken, small_disk, serve, share):  # noqa: F811
    out = shutil.copytree(unbroken.parents[1], small_disk / "runs")
    needed_kb = shutil.disk_usage(small_disk).used // 1024
    shutil.rmtree(out)
    fill(small_disk, int(share * needed_kb))

    with pytest.raises(StorageError, match="Free some space"):
        wisemae_ray.mil(settings, out=out)
    assert serve(out).request("0/table")[0] == 200
    (small_disk / "ballast").unlink()

    assert tables(wisemae_ray.mil(settings, out=out)) == tables(unbroken)
    assert not list(out.rglob("*.partial"))


def test_a_viewer_outlasts_the_deletion_of_its_result(unbroken, tmp_path, serve):  # noqa: F811
    out = shutil.copytree(unbroken.parents[1], tmp_path / "runs")
    viewer = serve(out)
    viewer.table()

    wisemae_ray.clean(out=out, delete=f"mil/{unbroken.name}")

    for path in ("1/table", "0/0/slide", "1/0/slide", "0/0/overlay/0"):
        status, body, _ = viewer.request(path)
        assert status != 500, body
