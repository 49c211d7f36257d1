import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch

import wisemae_ray
from tests.reporting.workspaces import CLASSES, COORDS, VALUES
from wisemae_ray.classifiers.classifier import BagClassifier
from wisemae_ray.viewer.calls import worded
from wisemae_ray.viewer.evidence import ADDITIVE_MODELS, shares_of
from wisemae_ray.workspace.features import Features
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.keys import Result


def with_features(study):
    folder = study.parents[2]
    return {"out": folder / "runs", "features": str(folder / "bags"), "external": {"features": str(folder / "other")}}


def test_the_table_has_every_slide_and_marks_the_wrong_call(out, serve):
    table = serve(out).table()

    assert len(table) == 25
    assert table.index[table["wise is_wrong"].eq(True)].tolist() == ["0009"]
    assert table.loc["0009", ["label", "site", "split", "wise text"]].tolist() == [
        *(CLASSES[1], "south", "test", f"{CLASSES[0]} (0.90)")
    ]
    assert table.at["0009", "wise error"] == pytest.approx(0.9)
    assert table.at["broken", "flags"] == "failed: The file is cut short."


def test_numbers_and_grades_are_worded_with_their_errors():
    numbers = worded(pd.DataFrame({"estimate": [0.25, 1234.5]}), pd.Series(["0.75", None]))
    grades = worded(pd.DataFrame({"prediction": ["G1", "G3"], "estimate": [1.2, 2.6]}), pd.Series(["G1", "G2"]))

    assert numbers["text"].tolist() == ["estimate (0.25)", "estimate (1234)"]
    assert numbers["error"].tolist() == pytest.approx([0.5, np.nan], nan_ok=True)
    assert not numbers["is_wrong"].any()
    assert grades[["text", "is_wrong"]].to_numpy().tolist() == [["G1 (1.2)", False], ["G3 (2.6)", True]]


def test_overlays_put_each_value_on_its_own_square(out, serve):
    client = serve(out)

    for name in ("Attention of wise", "Energy"):
        layer = client.overlay("0/9", name)
        assert list(zip(layer["x"], layer["y"], strict=True)) == list(map(tuple, COORDS))
        assert np.argsort(layer["shades"]).tolist() == np.argsort(VALUES).tolist()
        assert VALUES[layer["top"]].tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    selection = client.overlay("0/9", "Selection")
    assert [selection["x"], selection["y"]] == COORDS[VALUES > 5].T.tolist()


def test_no_model_is_drawn_over_a_slide_that_it_never_saw(out, serve):
    (path,) = out.glob("mil/*/fingerprints.json")
    path.write_text(json.dumps({"slides": {"0009": "1-another"}}))

    about = serve(out).json("0/9/slide")

    assert not any("wise" in name for name in about["overlays"])
    assert "another file" in about["notes"][0]


def test_every_result_and_overlay_of_the_first_release_opens(released, serve):
    client, names = serve(released / "runs", slides=str(released / "slides")), set()

    for tray in range(len(client.json("trays")["titles"])):
        for row in client.table(tray).drop_duplicates("split")["row"]:
            for number, name in enumerate(client.json(f"{tray}/{row}/slide")["overlays"]):
                layer = client.json(f"{tray}/{row}/overlay/{number}")
                assert len(layer.get("x") or client.picture(f"{tray}/{row}/{layer['picture']}"))
                names.add(name)

    assert names >= {"Attention", "Attention of wise", "Evidence of mean for dark", "Mask", "Selection", "Clusters"}
    new = client.tray("New slides")
    stored = pd.read_csv(next(released.glob("runs/predictions/*/predictions.csv")))
    assert client.table(new).at["00", "wise text"].startswith(stored.at[0, "prediction"])
    pixels = client.picture(f"{new}/0/view/256/0/0.jpg")[:192].astype(int)
    assert np.abs(pixels - tifffile.imread(released / "slides/00.tif")).mean() < 3


def test_a_slide_that_has_moved_or_changed_is_named_and_keeps_its_thumbnail(released, serve):
    shutil.copy(released / "slides/01.tif", released / "slides/00.tif")
    moved, changed = serve(released / "runs"), serve(released / "runs", slides=str(released / "slides"))

    assert "add --slides" in moved.json("0/0/pyramid", 422)["error"]
    assert "is not the file" in changed.json("0/0/view/256/0/0.jpg", 422)["error"]
    assert moved.picture("0/0/thumbnail.jpg").shape == (192, 256, 3)


def test_a_damaged_result_is_left_out_and_the_slides_still_show(out, serve, caplog):
    next(out.glob("mil/*/metrics.csv")).write_text("model\n")

    client = serve(out)

    assert client.json("trays")["titles"] == ["Slides, with no model"]
    assert len(client.table()) == 25
    assert "metrics.csv is damaged" in caplog.text


def test_each_slide_gets_its_patients_risk_from_the_fold_that_tested_it(study, serve):
    client = serve(study.parents[1])
    rows = pd.read_csv(study / "predictions.csv").query("target == 'survival' and model == 'wise' and split != 'val'")

    table = client.table(client.tray("survival"))

    assert table["split"].value_counts().to_dict() == {"test": 60, "external": 12}
    assert table["wise number"].tolist() == pytest.approx(rows.groupby("patient").risk.mean()[table.patient].tolist())
    assert table.at["P01-b", "label"] == "time 401, event 1"
    assert len(client.overlay("0/0", "Attention of wise")["x"]) == 12


def test_evidence_points_to_the_tiles_that_made_the_class(study, serve):
    client = serve(**with_features(study))

    for slide_id in ("P01-a", "X1-b"):
        slide = f"0/{client.table().at[slide_id, 'row']}"
        tumour, benign = (client.overlay(slide, f"Evidence of wise for {name}") for name in ("tumour", "benign"))
        assert set(tumour["top"][:2]) < {0, 1, 2}
        assert np.add(tumour["shades"], benign["shades"]).tolist() == [254] * 12
    risk = client.overlay(f"{client.tray('survival')}/2", "Evidence of wise for a higher risk")["shades"]
    assert np.mean(risk[:3]) > max(127, np.mean(risk[3:]))


@pytest.mark.parametrize(("model", "case"), [("wise-label", "X1-a"), ("wise-survival", "X1")])
def test_new_feature_files_show_their_calls_and_attention(study, serve, tmp_path, model, case):
    given = {"features": str(study.parents[2] / "other"), "labels": str(study.parents[2] / "other.csv")}
    given |= {"time_column": "days", "event_column": "died"} if "survival" in model else {}
    result = wisemae_ray.predict(model=str(study / "models" / model), out=str(tmp_path), device="cpu", **given)
    stored = pd.read_csv(result / "predictions.csv").set_index("slide_id").filter(regex="^(prob_|risk$)")
    tiles = json.loads((result / "X1-a.geojson").read_text())["features"]

    table = (client := serve(tmp_path)).table()

    assert table.at[case, "wise number"] == pytest.approx(stored.loc[case].max())
    top = np.argmax([tile["properties"]["measurements"]["attention"] for tile in tiles])
    assert client.overlay(f"0/{table.at['X1-a', 'row']}", "Attention")["top"][0] == top


@pytest.mark.parametrize("model", ADDITIVE_MODELS)
def test_the_tiles_shares_add_up_to_the_models_answer(model):
    torch.manual_seed(0)
    member = BagClassifier(model, 8, 3)
    for values in (*member.model.state_dict().values(), member.output_scale):
        values.data.normal_(std=0.2)
    bag = member.prepare([Features(values=np.random.default_rng(0).normal(size=(50, 8)).astype(np.float32))])

    assert shares_of(model, member, bag).sum(axis=0) == pytest.approx(member.predict(bag)[0], abs=1e-5)


def test_features_without_positions_are_mapped_but_not_drawn(study, serve, tmp_path):
    for path in shutil.copytree(study.parents[2] / "bags", tmp_path / "bags").glob("*.h5"):
        with h5py.File(path, "r+") as file:
            del file["coords"]
    client = serve(study.parents[1], features=str(tmp_path / "bags"))

    assert "does not say where" in client.overlay("0/0", "Embedded tiles", 422)["error"]
    assert sum(x is not None for x in client.json("0/map")["x"]) == 60
    assert client.json("0/clusters")["clusters"][0]["tiles"][0]["x"] is None


def test_a_variant_of_a_sweep_never_shows_another_variants_label(out, serve):
    cohort = pd.read_csv(out / "cohort.csv", dtype=str)
    pd.concat([cohort, cohort[:1].assign(slide_id="broken", label="another")]).to_csv(out / "cohort.csv", index=False)
    client = serve(out)

    assert pd.isna(client.table(client.tray("wavelet=haar")).at["broken", "label"])
    assert client.table(client.tray("no model")).at["broken", "label"] == "another"


def test_new_slides_name_their_target_and_show_the_probability_of_a_numbered_class(tmp_path, serve):
    (result := Result(as_path(tmp_path), "predictions", "wise", {})).begin()
    (result.folder / "manifest.csv").write_text("slide_id,path,status,reason\na,a.svs,ok,\nb,b.svs,failed,Cut short.\n")
    (result.folder / "predictions.csv").write_text(
        "slide_id,prediction,prob_0,prob_1,call_at_cutoff,target\na,0,0.6,0.4,1,MSI\n"
    )

    table = (client := serve(tmp_path)).table(client.tray("New slides for MSI"))

    assert [table.at["a", "wise text"], table.at["b", "flags"]] == ["0 (0.60)", "failed: Cut short."]


def test_an_external_slide_that_was_renamed_keeps_its_own_features(study, serve, tmp_path):
    shutil.copytree(study.parents[1], tmp_path / "runs")
    for path in tmp_path.glob("runs/mil/*/*"):
        if path.suffix in (".csv", ".json"):
            path.write_text(path.read_text().replace("X1-b", "external-P01-a"))
    (other := shutil.copytree(study.parents[2] / "other", tmp_path / "other") / "X1-b.h5").rename(
        other.with_stem("P01-a")
    )
    client = serve(**with_features(study) | {"out": tmp_path / "runs", "external": {"features": str(other.parent)}})

    for name in ("P01-a", "external-P01-a"):  # Evidence is offered only for the very file that the model saw.
        assert "Evidence of wise for tumour" in client.json(f"0/{client.table().at[name, 'row']}/slide")["overlays"]
