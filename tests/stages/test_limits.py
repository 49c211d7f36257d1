"""Sizes past the limits are refused in a process that has little memory and little time."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile

from wisemae_ray import InputError
from wisemae_ray.evaluation.controls import typed_covariates

HUNDRED = list(range(1, 101))
BOMB = "slides: [&a0 [x, x], " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(12)) + "]"
CAPPED = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
import wisemae_ray.commands.dispatch, wisemae_ray.runtime.cluster
from wisemae_ray.cli import main
wisemae_ray.runtime.cluster.resolve_device = None
for arguments in json.load(sys.stdin):
    started = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
        status = main(arguments)
    print(json.dumps([status, said.getvalue(), time.process_time() - started]))
"""


def write_terapixel_header(path):
    tifffile.imwrite(path, np.zeros((16, 16, 3), np.uint8), tile=(16, 16), resolution=(4e4, 4e4), resolutionunit=3)
    with tifffile.TiffFile(path, mode="r+b") as file:
        for name in ("ImageWidth", "ImageLength", "TileWidth", "TileLength"):
            file.pages[0].tags[name].overwrite(1 << 20, dtype="I")


def write_claims(folder, tiles):
    folder.mkdir()
    for number in range(20):
        with h5py.File(folder / f"{'ab'[number % 2]}{number}.h5", "w") as file:
            file.create_dataset("features", (tiles + number, 768), "f4", chunks=(1, 768))
    return ["mil", "--features", folder, "--label_pattern", r"([ab])\d+\.h5"]


def test_a_covariate_has_at_most_200_categories():
    wards = pd.DataFrame({"ward": [f"ward {number}" for number in range(201)]})

    assert typed_covariates(wards[:200]).ward.nunique() == 200
    with pytest.raises(InputError, match=r"201 different values.* is 200"):
        typed_covariates(wards)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_sizes_past_the_limits_are_refused_quickly_in_little_memory(tmp_path):
    write_terapixel_header(tmp_path / "huge.tif")
    (tmp_path / "bomb.yaml").write_text(BOMB)
    (tmp_path / "loop.yaml").write_text("slides: &a [*a]")
    cases = [
        (["tiles", "--slides", tmp_path / "huge.tif"], 3, "250 gigapixels"),
        (["qc", "--slides", tmp_path / "huge.tif"], 3, "250 gigapixels"),
        (["view", "--port", 10**6], 2, "port is 1000000"),
        (["mil", "--label_column", *(f"gene{number}" for number in range(1001))], 2, "number of targets is 1001"),
        (["mil", "--label_column", *HUNDRED, "--split.folds", 100, "--mil.seeds", 11], 2, "trainings"),
        (write_claims(tmp_path / "past", 10**9), 2, "The limits are"),
        (write_claims(tmp_path / "within", 5 * 10**6), 2, "holds fewer"),
        (["run", "--config", tmp_path / "bomb.yaml"], 2, "bomb.yaml holds over 100,000 values"),
        (["run", "--config", tmp_path / "loop.yaml"], 2, "20 deep"),
        (["run", "--slides", "[" * 5000 + "]" * 5000], 2, "20 deep"),
        (
            ["sweep", "--sweep.grid", f"{{seed: {HUNDRED}, mil.seeds: {HUNDRED}, mil.epochs: {HUNDRED}}}"],
            2,
            "1,000,000",
        ),
        (["sweep", "--sweep.grid", f"{{seed: {HUNDRED}}}", "--mil.seeds", 100, "--split.folds", 100], 2, "1,000,000"),
        (["mil", "--mil.search", f"{{max_bag: {HUNDRED}, lr: {HUNDRED}, weight_decay: {HUNDRED}}}"], 2, "at most 1000"),
        (["mil", "--mil.search", f"{{max_bag: {list(range(1, 1001))}}}", "--split.folds", 100], 2, "trainings"),
        (["run", "--pretrain.epochs", 10**400], 2, "pretrain.epochs"),
    ]
    for name in (
        *("mil.seeds", "split.folds", "finetune.seeds", "tiles.size", "workers", "finetune.tiles_per_slide"),
        *("embed.batch_size", "pretrain.batch_size", "finetune.batch_size", "pretrain.width", "pretrain.depth"),
    ):
        cases.append((["run", f"--{name}", 10**6], 2, f"{name} is 1000000, but must be between"))
    commands = [[*map(str, arguments), "--out", str(tmp_path / "runs")] for arguments, _, _ in cases]

    run = subprocess.run([sys.executable, "-c", CAPPED], input=json.dumps(commands), capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    for line, (_, expected, words) in zip(run.stdout.splitlines(), cases, strict=True):
        status, said, cpu_seconds = json.loads(line)
        assert (status, words in said) == (expected, True), said
        assert cpu_seconds < 20
