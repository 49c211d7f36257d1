import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from tests.classifiers.planted import TILE_PX, feature_set, grid, plant, run_here, write_bag
from wisemae_ray.classifiers import bags
from wisemae_ray.classifiers.model_folder import read_model_folder
from wisemae_ray.classifiers.saved import Ensemble
from wisemae_ray.classifiers.scaling import Scaler
from wisemae_ray.classifiers.search import rounds
from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.loading import load_config
from wisemae_ray.config.mil import MODEL_NAMES, MilSettings
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.features import read_features
from wisemae_ray.workspace.file_sets import FeatureRecipe
from wisemae_ray.workspace.files import as_path, read_table
from wisemae_ray.workspace.moments import Moments

QUICK = MilSettings(seeds=1, epochs=4)
RECIPES = pytest.mark.parametrize("recipe", ["fast", "paper"])


def quick(**changes):
    return dataclasses.replace(QUICK, **changes)


def auc_of(folder):
    return read_table(folder / "metrics.csv").query("split == 'test' and metric == 'auc'").value.item()


def probabilities(folder, split):
    return read_table(folder / "predictions.csv").query("split == @split").filter(like="prob_").to_numpy()


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("planted"), levels=3)


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """Labels say nothing of the bags. With this many test slides, chance lies within 0.5 ± 0.15."""
    return plant(tmp_path_factory.mktemp("shuffled"), slides=(16, 4, 120), tiles=12, levels=3, shuffle=True)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_finds_a_planted_signal(name, cohort, tmp_path, narrow_hagmil):
    assert auc_of(run_here(tmp_path, quick(models=[name], lr=2e-2 if name == "hagmil" else None), *cohort[:2])) >= 0.95


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_is_at_chance_on_shuffled_labels(name, shuffled, tmp_path, narrow_hagmil):
    assert auc_of(run_here(tmp_path, quick(models=[name], epochs=3), *shuffled[:2])) == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
def test_hagmil_at_full_width_finds_a_planted_signal(cohort, tmp_path):
    assert auc_of(run_here(tmp_path, quick(models=["hagmil"], epochs=2), *cohort[:2])) >= 0.95


def test_attention_is_highest_on_the_planted_tiles_at_their_coordinates(cohort, tmp_path):
    splits, features, marked = cohort
    table = pd.read_parquet(run_here(tmp_path, quick(seeds=2, epochs=10), splits, features) / "attention/wise.parquet")
    assert set(table.slide_id) == set(splits.slide_id[splits.split == "test"])
    assert set(table["size"]) == {TILE_PX}
    planted = [
        (x, y) in set(map(tuple, grid(32)[marked[slide]])) for slide, x, y in table[["slide_id", "x", "y"]].values
    ]
    assert roc_auc_score(planted, table.attention) > 0.9
    np.testing.assert_allclose(table.groupby("slide_id").attention.sum(), 1, atol=1e-5)


@RECIPES
def test_training_stops_after_its_patience_and_keeps_the_best_epoch(recipe, shuffled, tmp_path):
    settings = quick(recipe=recipe, epochs=100, min_epochs=0, patience=3, lr=0.02, balance_classes=False)
    folder = run_here(tmp_path, settings, *shuffled[:2])
    losses = read_table(folder / "history.csv").val_loss
    assert len(losses) == losses.argmin() + 1 + 3
    labels = read_table(folder / "predictions.csv").query("split == 'val'").label
    assert log_loss(labels, probabilities(folder, "val")) == pytest.approx(losses.min(), rel=1e-4)


def test_test_slides_and_their_labels_reach_no_weight_and_no_choice(tmp_path):
    splits, features, _ = plant(tmp_path / "a")
    settings = quick(search={"lr": [1e-3, 1e-2]})
    before = run_here(tmp_path / "before", settings, splits, features)

    is_test = splits.split == "test"
    files = dict(features[0][0].files)
    for slide_id in splits.slide_id[is_test]:
        files[slide_id] = tmp_path / "b" / f"{slide_id}.h5"
        write_bag(files[slide_id], np.full((3, 16), 1000, np.float32))
    splits.loc[is_test, "label"] = splits.label[is_test].to_numpy()[::-1]
    after = run_here(tmp_path / "after", settings, splits, {0: [feature_set(files)]})

    for name in ("models/wise/fold0-seed0.safetensors", "search.csv"):
        assert (before / name).read_bytes() == (after / name).read_bytes()


@pytest.mark.parametrize("max_bag", [None, 9])
def test_results_do_not_depend_on_row_order_or_on_what_fits_in_memory(
    max_bag, cohort, tmp_path, monkeypatch, narrow_hagmil
):
    splits, features, _ = cohort
    settings = quick(models=["clam_sb", "hagmil"], epochs=1, max_bag=max_bag)
    kept = run_here(tmp_path / "kept", settings, splits, features)
    monkeypatch.setattr(bags, "_KEPT_ON_CPU_BYTES", 0)
    streamed = run_here(tmp_path / "streamed", settings, splits[::-1], features)
    assert (kept / "predictions.csv").read_bytes() == (streamed / "predictions.csv").read_bytes()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 0.5), ({"balance_classes": False}, 0.1), ({"recipe": "paper"}, 0.1)],
)
def test_by_default_a_rare_class_is_lifted_to_an_even_chance(settings, expected, tmp_path):
    splits, features, _ = plant(tmp_path, slides=(20, 10, 2))
    files = dict.fromkeys(splits.slide_id, features[0][0].files["0000"])
    splits["label"] = np.where(np.arange(len(splits)) % 10, "common", "rare")
    folder = run_here(tmp_path / "out", quick(lr=0.03, epochs=20, **settings), splits, {0: [feature_set(files)]})
    assert probabilities(folder, "test")[0, 1] == pytest.approx(expected, abs=0.07)


def test_a_search_drops_poor_candidates_early_and_chooses_within_each_fold(cohort, tmp_path):
    splits, features, _ = cohort
    # In fold 1 the validation labels contradict the training labels, so the rate that learns least wins.
    swapped = splits.label.where(splits.split != "val", splits.label.map({"class0": "class1", "class1": "class0"}))
    splits = pd.concat([splits, splits.assign(fold=1, label=swapped)])
    settings = quick(epochs=8, search={"lr": [1e-7, 1e-4, 1e-3, 1e-2]})
    folder = run_here(tmp_path, settings, splits, {0: features[0], 1: features[0]})

    table = read_table(folder / "search.csv")
    assert table.groupby(["fold", "round"]).epochs.agg(["size", "max"]).values.tolist() == [[4, 3], [2, 8]] * 2
    winners = table.query("round == 2 and kept")
    assert winners.lr.tolist() == [1e-2, 1e-7]
    assert read_table(folder / "history.csv").groupby("fold").val_loss.last().tolist() == pytest.approx(
        winners.val_loss.tolist(), rel=1e-4
    )


def test_a_search_resumes_with_the_same_candidates_when_its_names_are_reordered(cohort, tmp_path):
    splits, features, _ = cohort
    search = {"lr": [1e-7, 1e-2], "weight_decay": [0.0, 0.1]}
    first, resumed = (
        read_table(run_here(tmp_path, quick(epochs=2, search=order), splits, features) / "search.csv")
        for order in (search, dict(reversed(search.items())))
    )
    pd.testing.assert_frame_equal(first, resumed, check_like=True)


@pytest.mark.parametrize(
    ("candidates", "epochs", "expected"),
    [
        (1, 200, []),
        (2, 200, [(200, 1)]),
        (3, 200, [(10, 2), (200, 1)]),
        (27, 200, [(10, 9), (30, 3), (200, 1)]),
        (1000, 200, [(10, 334), (30, 112), (90, 38), (200, 1)]),
        (9, 2, [(2, 1)]),
    ],
)
def test_rounds_of_a_search(candidates, epochs, expected):
    assert rounds(candidates, epochs) == expected


@pytest.mark.parametrize("name", ["wise", "dtfd", "hagmil"])
def test_a_moved_model_folder_repeats_the_evaluation_and_names_no_one(name, cohort, tmp_path, narrow_hagmil):
    splits, features, _ = cohort
    encoder = tmp_path / "private" / "model"
    encoder.mkdir(parents=True)
    (encoder / "config.json").write_text(json.dumps({"architecture": "vit_tiny_patch16_224"}))
    (encoder / "model.safetensors").write_bytes(b"weights")
    levels = [
        dataclasses.replace(
            level,
            recipe=FeatureRecipe(
                encoder=str(encoder), seed=0, tiles=TileSettings(mpp=0.25 * 2**n), embed=EmbedSettings()
            ),
        )
        for n, level in enumerate(features[0])
    ]
    folder = run_here(tmp_path / "out", quick(models=[name], seeds=2, epochs=1), splits, {0: levels})
    moved = as_path(shutil.move(str(folder / "models" / name), tmp_path / "moved"))

    model = read_model_folder(str(moved))
    ensemble, recipe = Ensemble(model), model.folds[0].recipe
    bag = [read_features(level.files["0040"].path) for level in levels]
    verdict = ensemble.predict([bag])
    rows = read_table(folder / "predictions.csv").query("slide_id == '0040'")
    np.testing.assert_allclose(verdict.estimates, rows.filter(like="prob_").mean(), atol=1e-7)
    attention = pd.read_parquet(folder / f"attention/{name}.parquet").query("slide_id == '0040'").attention
    np.testing.assert_allclose(verdict.attention, attention, atol=1e-7)
    assert (as_path(recipe.encoder) / "model.safetensors").read_bytes() == b"weights"
    assert recipe.tiles.mpp == 0.25
    assert not any(
        word in path.read_text() for path in moved.glob("*.json") for word in ("private", "patient4", "0040")
    )

    assert verdict.distance < 1
    assert ensemble.predict([[dataclasses.replace(level, values=level.values + 5) for level in bag]]).distance > 1
    (moved / "fold0-seed1.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"fold0-seed1\.safetensors is missing or damaged"):
        Ensemble(model)


def test_scaling_standardises_all_training_tiles_and_silences_constant_features():
    rng = np.random.default_rng(0)
    values = [(rng.normal(size=(n, 4)) * [1, 30, 0.1, 0] + [1000, n, 0, 7]).astype(np.float32) for n in (1, 50, 70_000)]
    scaler = Scaler(4)
    scaler.fit([Moments.of(bag) for bag in values])
    together = np.concatenate(values).astype(float)[:, :3]
    scaled = torch.cat([scaler(torch.from_numpy(bag)) for bag in values]).numpy()
    np.testing.assert_allclose(scaled[:, :3], (together - together.mean(0)) / together.std(0), atol=1e-3)
    assert not scaled[:, 3].any()


def test_a_bag_that_is_not_finite_is_named(tmp_path):
    splits, features, _ = plant(tmp_path, slides=(4, 2, 4))
    write_bag(tmp_path / "overflowed.h5", np.full((2, 16), np.inf, np.float16))
    files = features[0][0].files | {"0009": tmp_path / "overflowed.h5"}

    with pytest.raises(InputError, match=r"overflowed\.h5 holds features that are NaN or infinite"):
        run_here(tmp_path / "a", QUICK, splits, {0: [feature_set(files)]})


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("models", "clam", "one of abmil, clam_mb"),
        ("models", "wise,wise", "free of repeats"),
        ("lr", "nan", "above 0"),
        ("search", "{seeds: [1, 2]}", "one of lr, weight_decay, max_bag"),
        ("search", "{max_bag: [1.5]}", "mil.max_bag"),
        ("search", "{lr: [0]}", "above 0"),
        ("search", {"lr": [0.1] * 40, "weight_decay": [0.1] * 40}, "at most 1000"),
    ],
)
def test_bad_settings_are_refused(setting, value, message):
    with pytest.raises(InputError, match=message):
        load_config({f"mil.{setting}": value})
