import re
import shutil
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import requests
from sklearn.metrics import roc_auc_score

from tests.commands import BRIEF, flags, wisemae
from wisemae_ray.cli import main
from wisemae_ray.viewer.server import Viewer

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_demo_learns_its_classes_and_says_that_they_are_drawn(demo):
    predictions = pd.read_csv(demo.run.result / "predictions.csv").query("split == 'test' and model == 'wise'")
    positive = "prob_tumour"
    by_seed = [
        roc_auc_score("prob_" + rows.label == positive, rows[positive]) for _, rows in predictions.groupby("seed")
    ]
    metrics = pd.read_csv(demo.run.result / "metrics.csv").query("model == 'wise'").set_index(["split", "metric"])

    assert metrics.value["test", "auc"] == pytest.approx(np.mean(by_seed))
    assert np.mean(by_seed) >= 0.85
    assert "synthetic" in demo.run.err
    assert (demo.out / "report.html").exists()


def test_no_test_patient_reaches_pretraining(demo):
    splits = pd.read_csv(demo.run.result / "splits.csv", dtype=str)
    (trained_on,) = demo.out.glob("encoders/*/slides.csv")

    assert set(pd.read_csv(trained_on, dtype=str).patient) == set(splits.patient[splits.split != "test"])
    assert splits.groupby("patient").split.nunique().max() == 1


def test_timm_gives_the_stored_features_from_the_slides_own_pixels(demo):
    import openslide
    import timm
    import torch

    (model,) = demo.out.glob("encoders/*/model")
    (manifest,) = demo.out.glob("features/*/manifest.csv")
    slide = pd.read_csv(manifest, dtype=str).iloc[0]
    with h5py.File(manifest.parent / f"{slide.slide_id}.h5") as file:
        features, coords = file["features"][:4], file["coords"][:4]
    encoder = timm.create_model(f"local-dir:{model}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(encoder))
    with openslide.OpenSlide(slide.path) as reader:
        tiles = [
            transform(reader.read_region(tuple(corner), 0, (224, 224)).convert("RGB")) for corner in coords.tolist()
        ]

    expected = encoder(torch.stack(tiles)).detach().numpy()

    assert np.linalg.norm(features - expected) < 0.02 * np.linalg.norm(expected)  # The features may be from bfloat16.


def test_ray_is_started_once_says_nothing_and_is_gone_afterwards(demo):
    assert demo.run.out.splitlines() == [str(demo.run.result)]
    assert demo.run.err.count("Starting Ray") == 1
    assert not re.search(r"pid=|\.cc:\d|INFO|WARNING|Warning|Traceback|ray\.\w+", demo.run.err), demo.run.err
    assert demo.run.processes() == []


def test_at_a_terminal_the_demo_ends_in_the_viewer(finished, no_ray, monkeypatch, capsys):
    pages = []

    def look_and_stop(viewer):
        pages.append(requests.get(viewer.url, timeout=60, proxies={"http": ""}))
        raise KeyboardInterrupt

    monkeypatch.setattr(Viewer, "wait", look_and_stop)
    monkeypatch.setattr("wisemae_ray.api.shutdown", lambda: None)  # Other tests share a Ray.
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)

    for under_ci in ("true", ""):
        monkeypatch.setenv("CI", under_ci)
        assert main(["demo", "--out", str(finished.out)]) == 0

    said = capsys.readouterr()
    assert [(page.status_code, page.url) for page in pages] == [(200, said.out.splitlines()[-1])]
    assert f"wisemae view --out {finished.out}" in said.err


def test_open_sockets_are_on_loopback(demo):
    assert demo.addresses
    assert demo.addresses <= LOOPBACK


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_address_beyond_loopback_is_even_tried(tmp_path):
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", tmp_path / "trace"]

    assert wisemae("demo", "--out", tmp_path / "runs", *flags(BRIEF | {"workers": 2}), prefix=strace).returncode == 0

    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', (tmp_path / "trace").read_text())
    assert addresses
    assert set(addresses) <= LOOPBACK
