"""Really full and really read-only disks. These mount, so run them in a mount namespace of their own."""

import re
import shutil
import subprocess
from contextlib import ExitStack, suppress

import pytest

import wisemae_ray
from tests.commands import BRIEF_FINETUNE, DEMO_SETTINGS, Wisemae, finished_work, flags, stamps, wisemae
from tests.servers import wait_until
from wisemae_ray.api import execute
from wisemae_ray.cli import main
from wisemae_ray.errors import StorageError

pytestmark = pytest.mark.slow


@pytest.fixture
def mount(tmp_path):
    def mounted(*arguments):
        point = tmp_path / f"disk{len(list(tmp_path.glob('disk*')))}"
        point.mkdir()
        if not shutil.which("mount") or subprocess.run(["mount", *arguments, point], capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        mounts.callback(subprocess.run, ["umount", "--lazy", point], check=True)
        return point

    with ExitStack() as mounts:
        yield mounted


@pytest.fixture
def small_disk(mount):
    return mount("-t", "tmpfs", "-o", "size=200m", "none")


def fill(disk, leaving_kb):
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 1024 * leaving_kb))


def contents(folder, pattern):
    found = {path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern)}
    assert found
    return found


@pytest.mark.parametrize(
    ("command", "settings", "free_kb", "made"),
    [
        ("qc", {}, 100, "qc/*/qc.csv"),
        ("tiles", {}, 3000, "tiles/*/shards/*"),
        ("pretrain", {}, 1000, "encoders/*/model/*"),
        ("embed", {}, 400, "features/*/*.h5"),
        ("mil", {}, 400, "mil/*/predictions.csv"),
        ("report", {}, 20, "report.html"),
        ("probe", {}, 20, "probes/*/metrics.csv"),
        ("finetune", BRIEF_FINETUNE, 200, "finetunes/*/metrics.csv"),
        ("export", {"to": "clam"}, 100, "exports/*/pt_files/*"),
        ("export", {"to": "stamp"}, 100, "exports/*/features/*"),
        ("predict", {}, 20, "predictions/*/*.geojson"),
        ("sweep", {"sweep.grid": {"mil.epochs": [1, 2]}, "mil.seeds": 1}, 40, "sweeps/*/results.csv"),
    ],
)
def test_a_full_disk_is_named_and_with_room_again_the_command_ends_well(
    finished, small_disk, capfd, command, settings, free_kb, made
):
    out = shutil.copytree(finished.out, small_disk / "runs", ignore=shutil.ignore_patterns(made.split("/")[0]))
    settings = settings | {"out": out}
    if command == "predict":
        settings |= {"model": finished.mil, "slides": min(finished.slides.iterdir()), "labels": None}
    fill(small_disk, free_kb)

    with pytest.raises(StorageError, match=rf"No space left on device: '{re.escape(str(out))}/.*Free some space"):
        execute(command, finished.config, settings)
    kept = finished_work(out)
    (small_disk / "ballast").unlink()
    outcome = execute(command, finished.config, settings)

    assert not outcome.failed_slides and not outcome.failed_variants
    assert kept.items() <= stamps(out).items()
    assert not list(out.rglob("*.partial"))
    assert "Traceback" not in capfd.readouterr().err
    if command in ("tiles", "pretrain", "embed", "mil"):
        assert contents(out, made) == contents(finished.out, made)
    else:
        assert contents(out, made)


def test_clean_frees_a_disk_that_has_no_byte_left(finished, small_disk):
    out = shutil.copytree(finished.out, small_disk / "runs")
    fill(small_disk, 0)

    wisemae_ray.clean(out=out, delete=f"tiles/{next(out.glob('tiles/*')).name}")

    assert shutil.disk_usage(small_disk).free > 1e6


@pytest.mark.parametrize("free_kb", [0, 1000])
def test_a_full_temporary_folder_is_named_before_ray_starts(drawn, small_disk, tmp_path, free_kb):
    fill(small_disk, free_kb)

    run = wisemae("tiles", *flags(drawn | {"out": tmp_path / "runs"}), environment={"TMPDIR": str(small_disk)})

    assert (run.returncode, "Starting Ray" in run.err) == (1, False)
    assert f"error: The temporary folder {small_disk} has" in run.err


def test_a_temporary_folder_that_fills_up_meanwhile_ends_well_or_is_named(finished, small_disk, tmp_path):
    short = tmp_path.parents[1] / "t"  # Ray's sockets need a short path.
    short.unlink(missing_ok=True)
    short.symlink_to(small_disk)
    min(finished.out.glob("features/*/*.h5")).unlink()
    shutil.rmtree(finished.mil)
    run = Wisemae("mil", *finished.arguments, environment={"TMPDIR": str(short), "RAY_TMPDIR": str(short)})
    wait_until(lambda: len(list(finished.out.glob("features/*/*.h5"))) == 20, 300, "the features")
    with suppress(OSError):
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).total))

    run.finish(300)

    assert "Traceback" not in run.err, run.err
    assert run.returncode == 0 or (run.returncode == 1 and "TMPDIR" in run.err), run.err


def test_a_read_only_workspace_serves_what_is_finished_and_refuses_new_work_at_once(
    finished, mount, tmp_path, no_ray, capsys
):
    wisemae_ray.run(finished.config)
    out = mount("-o", "bind,ro", finished.out)
    inputs = {"slides": out / "synthetic/slides", "labels": finished.labels, "out": out}
    tiles = f"tiles/{next(out.glob('tiles/*')).name}"
    slide = min(finished.slides.iterdir())

    def status(command, **settings):
        return main([command, "--config", str(DEMO_SETTINGS), *flags(inputs | settings)])

    for command in ("inspect", "clean", "tiles", "pretrain", "embed", "mil", "run", "report"):
        assert status(command) == 0, capsys.readouterr().err
    assert status("predict", model=out / "mil" / finished.mil.name, slides=slide, out=tmp_path / "new") == 0
    for command, settings in [
        ("tiles", {"tiles.keep": 0.3}),
        ("pretrain", {"seed": 1}),
        ("embed", {"embed.dtype": "float16"}),
        ("mil", {"mil.seeds": 1}),
        ("probe", {}),
        ("finetune", BRIEF_FINETUNE),
        ("export", {"to": "clam"}),
        ("export", {"to": "stamp"}),
        ("qc", {}),
        ("predict", {"model": finished.mil, "slides": slide}),
        ("clean", {"delete": tiles}),
    ]:
        capsys.readouterr()
        assert status(command, **settings) == 2, command
        assert f"Read-only file system: '{out}/" in capsys.readouterr().err
