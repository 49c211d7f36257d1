"""`probe` and `finetune`, as commands."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.transforms import functional

import wisemae_ray
from tests.commands import DEMO_SETTINGS, stamps
from tests.drawn_slides import tissue
from tests.encoders.small_encoders import fetch_resnet18, write_encoder
from wisemae_ray.errors import InputError
from wisemae_ray.stages.encoder_refs import find_encoder
from wisemae_ray.workspace.files import as_path, read_table

BRIEF = {"epochs": 2, "batch_size": 16, "augment": "flips", "tiles_per_slide": 4, "bag_size": 2}


def draw_tiles(folder, count, side_px=32, seed=0):
    """Two classes that differ in their blur, in many tints."""
    random = np.random.default_rng(seed)
    for label, blur in (("01", 1), ("blurred", 5)):
        (folder / label).mkdir(parents=True)
        for index in range(count):
            pixels = tissue(64, 64, random.integers(2**31)) * random.uniform(0.7, 1, 3)
            small = Image.fromarray(pixels.astype(np.uint8)).reduce(int(blur + random.integers(3)))
            small.resize((side_px, side_px)).save(folder / label / f"{index}.png")
    return folder


@pytest.fixture
def tiles(tmp_path, no_ray):
    write_encoder(tmp_path / "encoder")
    return {
        "tile_folder": draw_tiles(tmp_path / "tiles", 15),
        "encoder": tmp_path / "encoder",
        "out": tmp_path / "runs",
    }


def on_test(folder, metric):
    metrics = read_table(folder / "metrics.csv")
    return metrics[(metrics.split == "test") & (metrics.metric == metric)].set_index("model").value


def assert_agrees_with_timm_and_scikit_learn(images, out, monkeypatch):
    name = fetch_resnet18()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    result = wisemae_ray.probe(tile_folder=images, encoder=name, out=out, embed={"precision": "float32"})
    by_default = wisemae_ray.probe(tile_folder=images, encoder=name, out=out)

    rows = pd.read_csv(result / "splits.csv", dtype=str)
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    scaling = [model.pretrained_cfg[key] for key in ("mean", "std")]
    with torch.no_grad():
        pixels = (functional.to_tensor(Image.open(images / path)) for path in rows.slide_id)
        features = np.array([model(functional.normalize(tile, *scaling)[None])[0].numpy() for tile in pixels])
    train, val, test = (rows.split == split for split in ("train", "val", "test"))
    fits = [
        make_pipeline(StandardScaler(), LogisticRegression(C=10.0**power, tol=1e-8, max_iter=2000)).fit(
            features[train], rows.label[train]
        )
        for power in range(-4, 3)
    ]
    best = min(fits, key=lambda fit: log_loss(rows.label[val], fit.predict_proba(features[val])))
    ours = (
        read_table(result / "predictions.csv").query("model == 'probe'").set_index("slide_id").loc[rows.slide_id[test]]
    )
    assert np.abs(ours.filter(like="prob_").to_numpy() - best.predict_proba(features[test])).mean() < 0.003
    # By default the encoder may compute in 16 bits, which can change the call on a tile near the boundary.
    assert on_test(by_default, "accuracy").probe == pytest.approx(
        best.score(features[test], rows.label[test]), abs=1.01 / test.sum() + 0.005
    )


def test_the_probe_of_resnet18_agrees_with_timm_and_scikit_learn_on_drawn_tiles(tmp_path, monkeypatch, no_ray):
    assert_agrees_with_timm_and_scikit_learn(draw_tiles(tmp_path / "tiles", 25, 224), tmp_path / "runs", monkeypatch)


@pytest.mark.parametrize("groups", [45, pytest.param(None, marks=pytest.mark.slow)])
def test_the_probe_of_resnet18_agrees_with_timm_and_scikit_learn_on_lung_tiles(
    real_data, tmp_path, monkeypatch, groups
):
    table = pd.read_csv(real_data / "lung-tiles/labels.csv")
    if groups:
        table = table.groupby("group").head(2)
        table = table[table.group.isin(table.group.drop_duplicates().sample(groups, random_state=0))]
    for path in table.path:
        (tmp_path / "tiles" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(real_data / "lung-tiles" / path, tmp_path / "tiles" / path)
    table.to_csv(tmp_path / "tiles/labels.csv", index=False)

    assert_agrees_with_timm_and_scikit_learn(tmp_path / "tiles", tmp_path / "runs", monkeypatch)


@pytest.mark.parametrize("command", ["probe", "finetune"])
def test_a_test_folder_is_the_test_set_of_the_encoder_and_of_colour(tiles, tmp_path, command):
    held_out = draw_tiles(tmp_path / "held out", 4, seed=1)

    result = getattr(wisemae_ray, command)(**tiles, test_folder=held_out, finetune=BRIEF)

    predictions = read_table(result / "predictions.csv")
    test = predictions[predictions.split == "test"]
    assert result.parent.name == f"{command}s"
    assert test.value_counts("model").to_dict() == {command: 8, "colour": 8}
    assert test.slide_id.str.startswith("test_folder/").all()
    np.testing.assert_allclose(predictions.prob_01 + predictions.prob_blurred, 1)
    assert set(on_test(result, "auc").dropna().index) == {command, "colour"}


@pytest.mark.parametrize("command", ["probe", "finetune"])
def test_a_rerun_does_nothing_until_an_image_or_the_weights_change(tiles, command):
    def run():
        return getattr(wisemae_ray, command)(**tiles, finetune=BRIEF)

    first = run()
    before = stamps(first)
    assert run() == first
    assert stamps(first) == before

    Image.new("RGB", (32, 32), "pink").save(tiles["tile_folder"] / "01/3.png")
    second = run()
    write_encoder(tiles["encoder"], seed=1)

    assert len({first, second, run()}) == 3


def test_the_kept_weights_give_the_tested_predictions_and_know_what_they_have_seen(tiles, tmp_path):
    result = wisemae_ray.finetune(**tiles, finetune=BRIEF | {"lr": 0.05})

    run, test = result / "runs/fold0-seed0", read_table(result / "predictions.csv").query("model == 'finetune'")
    model = timm.create_model(f"local-dir:{run}/model", pretrained=True).eval()
    head, classes = load_file(run / "head.safetensors"), json.loads((run / "head.json").read_text())["classes"]
    pixels = torch.stack([functional.to_tensor(Image.open(tiles["tile_folder"] / name)) for name in test.slide_id])
    with torch.no_grad():
        tokens = model.forward_features(functional.normalize(pixels, *map(model.pretrained_cfg.get, ("mean", "std"))))
        logits = model.forward_head(tokens, pre_logits=True) @ head["weight"].T + head["bias"]
    assert test.prob_01.std() > 0.002
    np.testing.assert_allclose(logits.softmax(1), test[[f"prob_{name}" for name in classes]], atol=0.002)
    assert wisemae_ray.probe(**tiles | {"encoder": run}).exists()
    shared = shutil.copytree(run / "model", tmp_path / "shared")
    for encoder in (run, shared):
        with pytest.raises(InputError, match="of the test patients"):
            wisemae_ray.probe(**tiles | {"encoder": encoder, "out": tmp_path / "other"}, split={"folds": 3})


def test_every_tile_is_tested_once_over_the_folds(tiles):
    result = wisemae_ray.probe(**tiles, split={"folds": 3})

    test = read_table(result / "predictions.csv").query("split == 'test' and model == 'probe'")
    assert (len(test), test.slide_id.nunique(), test.fold.nunique()) == (30, 30, 3)


@pytest.mark.parametrize("command", ["probe", "finetune"])
def test_a_damaged_image_is_named(tiles, command):
    (tiles["tile_folder"] / "01/3.png").write_bytes(b"not a picture")

    with pytest.raises(InputError, match=r"01/3\.png cannot be read"):
        getattr(wisemae_ray, command)(**tiles, finetune=BRIEF)


def test_tiles_and_workspace_may_be_on_s3(tiles, s3_bucket):
    for file in tiles["tile_folder"].glob("*/*"):
        (as_path(s3_bucket) / "tiles" / file.parent.name / file.name).write_bytes(file.read_bytes())

    remote = wisemae_ray.probe(**tiles | {"tile_folder": f"{s3_bucket}/tiles", "out": f"{s3_bucket}/runs"})

    local = wisemae_ray.probe(**tiles)
    assert (remote / "predictions.csv").read_bytes() == (local / "predictions.csv").read_bytes()


def test_on_feature_files_the_probe_sees_the_mean_and_leaves_out_empty_bags(tmp_path, no_ray):
    random = np.random.default_rng(0)
    (tmp_path / "features").mkdir()
    for index in range(41):
        # Tiles scatter widely, and only their mean tells the class.
        noise = 50 * random.normal(size=(5, 4))
        with h5py.File(tmp_path / f"features/{'ab'[index % 2]}_{index}.h5", "w") as file:
            file["features"] = (noise - noise.mean(0) + index % 2)[: 5 if index else 0].astype(np.float32)
    settings = {"features": tmp_path / "features", "label_pattern": r"([ab])_\d+\.h5", "out": tmp_path / "runs"}

    result = wisemae_ray.probe(**settings)

    assert on_test(result, "accuracy").to_dict() == {"probe": 1.0}
    assert len(read_table(result / "splits.csv")) == 40
    with pytest.raises(InputError, match="needs pixels"):
        wisemae_ray.finetune(**settings)


def test_on_slides_the_probe_uses_the_features_and_the_split_of_the_classifiers(finished, no_ray):
    result = wisemae_ray.probe(finished.config)

    assert (result / "splits.csv").read_text() == (finished.mil / "splits.csv").read_text()
    assert set(on_test(result, "auc").dropna().index) == {"probe", "colour", "site"}


def test_fine_tuning_on_slides_samples_each_once_and_counts_one_that_fails(finished):
    (encoder,) = (finished.out / "encoders").iterdir()
    broken = sorted(finished.slides.iterdir())[0]
    broken.write_bytes(b"")

    outcome = wisemae_ray.api.execute("finetune", finished.config, encoder=encoder, finetune=BRIEF | {"seeds": 2})

    assert list(outcome.failed_slides) == [broken.stem]
    assert broken.stem not in set(read_table(outcome.path / "splits.csv").slide_id)
    predictions = read_table(outcome.path / "predictions.csv")
    assert predictions.groupby("model").seed.nunique().to_dict() == {"finetune": 2, "colour": 1, "site": 1}
    (samples,) = (finished.out / "samples").iterdir()
    assert {len(pd.read_parquet(shard)) for shard in samples.glob("*.parquet")} == {4}
    kept = find_encoder(str(outcome.path / "runs/fold0-seed1"), 0, as_path(finished.out))
    assert (kept.tiles.mpp, kept.tiles.tile_px) == (0.25, 224)
    assert set(kept.seen.slides.slide_id) == set(read_table(encoder / "slides.csv").slide_id)


@pytest.mark.slow
def test_without_an_encoder_one_is_pretrained_on_the_tiles_that_are_not_tested(tmp_path):
    images, out = draw_tiles(tmp_path / "tiles", 15), tmp_path / "runs"

    result = wisemae_ray.probe(
        DEMO_SETTINGS, tile_folder=images, out=out, tiles={"size": 32}, pretrain={"max_steps": 2}
    )

    (seen,) = out.glob("encoders/*/slides.csv")
    splits = read_table(result / "splits.csv")
    assert set(read_table(seen).slide_id) == set(splits.slide_id[splits.split != "test"])
