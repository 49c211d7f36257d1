import json
import logging

import h5py
import numpy as np
import pandas as pd
import pytest

import wisemae_ray
from tests.commands import stamps
from tests.drawn_slides import restained, write_slide
from tests.quality.spoiled import MPP, blurred, marked, section, with_density
from wisemae_ray.api import execute
from wisemae_ray.console import log


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Sixteen slides, of which one class is a little paler, and three more that are odd."""
    folder = tmp_path_factory.mktemp("qc")
    (folder / "slides").mkdir()
    images = {f"s{n}": with_density(section(n)[:900, :900], 0.85 if n % 2 else 1) for n in range(16)}
    images |= {"blurred": blurred(section(), 25), "pen": marked(section(), 900)}
    images["trichrome"] = restained(section(), "aniline blue", 0.45, grain_px=40)
    for name, image in images.items():
        write_slide(folder / f"slides/{name}.tif", image, mpp=MPP)
    rows = "".join(f"s{n},p{n},{'ab'[n % 2]},{'xy'[n // 2 % 2]}\n" for n in range(16))
    (folder / "labels.csv").write_text("slide_id,patient,label,site\n" + rows)
    return {"slides": folder / "slides", "labels": folder / "labels.csv", "out": folder / "runs", "device": "cpu"}


@pytest.fixture
def said(caplog):
    log.addHandler(caplog.handler)
    yield lambda: "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    log.removeHandler(caplog.handler)


def flags_in(folder, name="qc.csv"):
    return pd.read_csv(folder / name, index_col="slide_id")["flags"].dropna().to_dict()


def test_qc_flags_the_odd_slides_and_the_report_says_what_differs_by_class(study, said, tmp_path, caplog):
    (tmp_path / "cut.svs").write_bytes((study["slides"] / "s0.tif").read_bytes()[:5000])
    outcome = execute("qc", study, slides=[study["slides"], tmp_path])
    before = stamps(outcome.path, "previews/*")

    flags, page = flags_in(outcome.path), wisemae_ray.report(out=study["out"]).read_text()

    assert {name: words.split()[0] for name, words in flags.items()} == {
        "blurred": "out",
        "cut": "cannot",
        "pen": "pen",
        "trichrome": "another",
    }
    assert list(outcome.failed_slides) == ["cut"]
    assert "blurred: out of focus" in said()
    assert "3 of 19 measured slides have a quality flag" in caplog.text
    assert "pretrained" not in said()
    assert "the tissue is out of focus" in (outcome.path / "manifest.csv").read_text()
    assert (outcome.path / "previews/pen.jpg").exists()
    assert "differ by class in" in page and "stain strength" in page and "differ by site" not in page
    assert flags["pen"] in page
    assert f"qc/{outcome.path.name}" in wisemae_ray.clean(out=study["out"])
    assert stamps(wisemae_ray.qc(study, slides=[study["slides"], tmp_path]), "previews/*") == before
    assert "16 slides of 16" in wisemae_ray.inspect(study, exclude_slides=[outcome.path / "qc.csv"], tiles={"mpp": 1})
    assert flags_in(wisemae_ray.qc(study, exclude_slides=[outcome.path / "qc.csv"])) == flags


def test_qc_names_slides_of_which_the_first_release_lost_tissue(study, said, tmp_path):
    settings = study | {"slides": study["slides"] / "trichrome.tif", "labels": None, "out": tmp_path, "tiles.mpp": 1}
    record = wisemae_ray.tiles(settings) / "ledger/trichrome.json"
    values = json.loads(record.read_text())
    del values["outcome"]["measures"], values["outcome"]["why_empty"]
    record.write_text(json.dumps(values))

    wisemae_ray.qc(settings)

    assert "release 0.1.0" in said() and "(trichrome)" in said()


def test_a_model_keeps_its_colours_and_predict_passes_flags_on(study, said, tmp_path):
    settings = study | {"out": tmp_path, "encoder": "random:resnet10t", "tiles": {"mpp": 2, "colour": "reinhard"}}
    settings |= {"mil": {"models": ["mean"], "seeds": 1, "epochs": 1}, "exclude_slides": ["blurred", "trichrome"]}
    result = wisemae_ray.mil(settings)
    (features,) = (tmp_path / "features").iterdir()

    predicted = wisemae_ray.predict(model=result, slides=study["slides"] / "pen.tif", out=tmp_path, device="cpu")

    assert flags_in(predicted, "predictions.csv") == flags_in(features) and list(flags_in(features)) == ["pen"]
    assert "predictions may be wrong (1): pen: pen marks" in said()
    assert len(list(features.glob("previews/*.jpg"))) == 17
    (again,) = tmp_path.glob("features/predict-*/pen.h5")
    assert json.loads((again.parent / "settings.json").read_text())["settings"]["bag"]["tiles"]["colour"] == "reinhard"
    with h5py.File(features / "pen.h5") as first, h5py.File(again) as second:
        np.testing.assert_allclose(first["features"], second["features"], atol=0.02)
