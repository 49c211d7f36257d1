"""Mistakes exit 2 before Ray starts."""

from pathlib import Path

import pytest

from tests.commands import flags, wisemae
from wisemae_ray.cli import main
from wisemae_ray.runtime.cluster import has_local_gpu


@pytest.fixture
def refusal(drawn, tmp_path, no_ray, capsys):
    def refused(*arguments, command="run"):
        inputs = {name: value for name, value in drawn.items() if f"--{name}" not in arguments}
        assert main([command, *flags(inputs | {"out": tmp_path / "runs"}), *map(str, arguments)]) == 2
        printed = capsys.readouterr()
        assert printed.out == ""
        assert not (tmp_path / "runs/splits").exists()
        return printed.err

    return refused


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--tiles.wavlet", "haar"], "Did you mean tiles.wavelet?"),
        (["--tiles.wavelet", "db44x"], "db44x"),
        (["--tiles.keep", "a fifth"], "tiles.keep is 'a fifth'"),
        (["--pretrain.model", "huge"], "'base'"),
        (["--mil.models", "wise,clam"], "clam_sb"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--labels", "absent.csv"], "absent.csv"),
        (["--slides", "absent"], "absent"),
        (["--encoder", "resnet_18_typo"], "resnet_18_typo"),
        (["--tiles.mpp", "0.1"], "--tiles.mpp 0.25"),
        (["--out", "s3://bucket/runs[1]"], "as patterns"),
        (["--out", __file__], "is a file"),
        (["--out", f"{__file__}/runs", "--pretrain.max_steps", 1], "Not a directory"),
    ],
)
def test_a_mistake_is_named(refusal, arguments, words):
    assert words in refusal(*arguments)


def test_days_of_cpu_work_stop_at_once_with_the_ways_out(refusal):
    if has_local_gpu():
        pytest.skip("needs a machine without a GPU")

    assert "--config cpu" in refusal("--pretrain.epochs", 100_000)
    assert "finds no NVIDIA GPU" in refusal("--device", "cuda")


def test_a_job_refuses_a_relative_workspace(refusal, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")

    assert "vanish" in refusal("--out", "runs")


def test_a_grid_of_a_million_is_refused(refusal):
    values = list(range(1, 101))

    assert "1,000,000" in refusal(
        "--sweep.grid", f"{{seed: {values}, mil.seeds: {values}, mil.epochs: {values}}}", command="sweep"
    )


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("{encoder: resnet5O}", "resnet5O"),
        ("{pretrain.mask_ratio: 0.999}", "mask_ratio"),
        ("{tiles.exclude_areas: AREAS}", "differ in what the slide"),
    ],
)
def test_a_mistake_in_the_last_variant_stops_a_sweep_at_its_start(refusal, drawn, tmp_path, variant, words):
    (tmp_path / f"{min(drawn['slides'].iterdir()).stem}.geojson").write_text("[]")
    variants = f"{{first: {{}}, last: {variant.replace('AREAS', str(tmp_path))}}}"

    for command in ("sweep", "inspect"):
        assert words in refusal("--sweep.variants", variants, command=command)


def test_ray_starts_under_a_temporary_folder_too_long_for_its_sockets(drawn, tmp_path):
    (scratch := tmp_path / ("scratch" * 10)).mkdir()
    slide = min(Path(drawn["slides"]).glob("*.tif"))

    run = wisemae("tiles", "--slides", slide, "--out", tmp_path / "runs", environment={"TMPDIR": str(scratch)})

    assert (run.result / "shards" / f"{slide.stem}.parquet").exists()
