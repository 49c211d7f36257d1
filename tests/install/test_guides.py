"""Follow each guide as its reader would: save its files of settings, and run its commands in order, on tiny inputs."""

import re
import shlex
import shutil
from pathlib import Path
from urllib.request import urlopen

import h5py
import numpy as np
import pandas as pd
import pytest

from tests.commands import ROOT
from tests.install.pages import commands_in, settings_files_in
from wisemae_ray import api
from wisemae_ray.cli import parse_arguments
from wisemae_ray.cohort.synthetic import draw_cohort

GUIDES = [
    # Only the guide to survival needs no slides, and so no Ray.
    pytest.param(path, id=path.stem, marks=[] if path.stem == "survival" else pytest.mark.slow)
    for path in sorted(ROOT.glob("docs/guides/*.md"))
]
# Only the gated foundation model, the schedules and the cluster with its storage are replaced.
BRIEF = {"mil.epochs": 2, "mil.seeds": 2, "pretrain": {"hours": None, "max_steps": 4, "batch_size": 16}}
STAND_IN = "random:test_vit"


def biomarker():
    slides, table = draw_cohort(Path())
    rows = pd.read_csv(table)
    status = rows.pop("label").map({"tumour": "MSI-H", "normal": "MSS"}).mask(rows.index == 0, "MSI-L")
    rows.assign(msi=status).to_csv(table, index=False)
    Path("new_slides").mkdir()
    shutil.move(slides / "synthetic-19.tif", "new_slides")


def quality():
    slides, _ = draw_cohort(Path())
    (slides / "broken.svs").write_bytes(b"no slide")
    Path("rejected.txt").write_text("broken\nsynthetic-03\n")


def pretraining():
    draw_cohort(Path())


def survival():
    for folder, table, patients in (("features", "clinical.csv", 80), ("other_features", "other.csv", 40)):
        rows = _bags(folder, patients, prefix=folder[0].upper())
        rng = np.random.default_rng(patients)
        rows.drop(columns="label").assign(
            os_days=rng.integers(30, 3000, patients),
            os_event=rng.integers(2, size=patients),
            age=rng.integers(40, 85, patients),
            sex=rng.choice(["female", "male"], patients),
            stage=rng.choice(["I", "II", "III"], patients),
        ).to_csv(table, index=False)


def other_tools():
    rows = _bags("trident/20x_256px_0px_overlap/features_uni_v2")
    rows.to_csv("labels.csv", index=False)
    _bags("clam/h5_files")
    rows.rename(columns={"patient": "case_id"}).drop(columns="site").to_csv("dataset.csv", index=False)
    Path("splits").mkdir()
    for fold in range(2):
        names = np.split(np.roll(rows["slide_id"], 10 * fold), [20, 30])
        pd.DataFrame(dict(zip(["train", "val", "test"], map(pd.Series, names), strict=True))).to_csv(
            f"splits/splits_{fold}.csv"
        )
    _bags("stamp", dataset="feats")
    pd.DataFrame({"PATIENT": rows["patient"], "FILENAME": rows["slide_id"] + ".h5"}).to_csv("slide.csv", index=False)
    pd.DataFrame({"PATIENT": rows["patient"], "isMSIH": rows["label"]}).to_csv("clini.csv", index=False)
    draw_cohort(Path("drawn"))[0].rename("slides")
    Path("drawn/labels.csv").rename("slide_labels.csv")


def _bags(folder, patients=40, prefix="S", dataset="features"):
    Path(folder).mkdir(parents=True)
    rng, rows = np.random.default_rng(ord(prefix)), []
    for number in range(patients):
        with h5py.File(f"{folder}/{prefix}{number:03d}.h5", "w") as file:
            file[dataset] = rng.normal(number % 2, 1, (12, 16)).astype(np.float32)
            file["coords"] = np.column_stack([np.arange(12) * 256, np.zeros(12, int)])
        rows.append(
            (f"{prefix}{number:03d}", f"{prefix}-patient-{number}", "ABC"[number % 3], ("no", "yes")[number % 2])
        )
    return pd.DataFrame(rows, columns=["slide_id", "patient", "site", "label"])


def newest(match):
    """Fill in KEY, as the reader does from what the command before printed."""
    return str(max(Path().glob(match[0].replace("KEY", "[!.]*")), key=lambda found: found.stat().st_mtime_ns))


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_can_be_followed_and_gives_the_files_that_it_names(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    globals()[guide.stem.replace("-", "_")]()
    text = re.sub(r"(?<![_`])uni_v2", STAND_IN, guide.read_text()).replace("/shared/", "")
    for name, content in settings_files_in(text).items():
        Path(name).write_text(content)

    for line in commands_in(text):
        command, files, flags = parse_arguments(shlex.split(re.sub(r"runs/\w+/KEY", newest, line), comments=True))
        if command == "view":
            with api.view(*files, flags) as viewer, urlopen(viewer.url) as page:
                assert page.status == 200
        else:
            assert getattr(api, command)(*files, flags, BRIEF)

    named = re.findall(r"`(runs/[^`]+)`", text)
    assert named
    assert [path for path in named if not any(Path().glob(re.sub(r"KEY|ID", "*", path).rstrip("/")))] == []
