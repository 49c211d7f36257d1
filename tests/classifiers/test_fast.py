"""What the fast recipe adds: stacks of models, and samples that stand for whole bags."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.classifiers.planted import bags_of, feature_set, finished, plant, write_bag
from tests.classifiers.test_bag_sets import Ranking
from wisemae_ray.classifiers import optimisers, passes, sampling, schedule
from wisemae_ray.classifiers.bags import TileStore
from wisemae_ray.classifiers.model import Bag, model_class
from wisemae_ray.classifiers.model_folder import read_model_folder
from wisemae_ray.classifiers.models import mean
from wisemae_ray.classifiers.saved import Ensemble
from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.config.mil import MODEL_NAMES, MilSettings
from wisemae_ray.targets.kinds.classes import Classes
from wisemae_ray.targets.kinds.number import Number
from wisemae_ray.workspace.features import Features, read_features

SAMPLED = [name for name in MODEL_NAMES if model_class(name).takes_samples]


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    splits, features, _ = plant(tmp_path_factory.mktemp("planted"), slides=(14, 4, 6), tiles=12)
    other = splits.assign(fold=1, split=np.roll(splits.split, 6))
    other.loc[other.index[other.split == "train"][0], "split"] = "test"
    return bags_of(pd.concat([splits, other]), {0: features[0], 1: features[0]})


@pytest.mark.parametrize("name", ["wise", "clam_sb"])
@pytest.mark.parametrize("ranks", [False, True])
def test_a_result_does_not_depend_on_what_is_trained_beside_it(name, ranks, folds, tmp_path):
    if ranks:
        folds = [replace(own, rows=own.rows.assign(label=own.rows.label.str[-1]), target=Ranking()) for own in folds]
    settings, columns = MilSettings(models=[name], seeds=1, epochs=2), folds[0].target.columns

    alone = finished(tmp_path / "alone", settings, folds[1:])
    together = finished(tmp_path / "together", replace(settings, seeds=2), folds).query("fold == 1")

    np.testing.assert_allclose(together.query("seed == 0")[columns], alone[columns], atol=1e-5)
    assert np.abs(together.query("seed == 1")[columns].to_numpy() - alone[columns].to_numpy()).max() > 1e-4


@pytest.mark.parametrize("name", ["wise", "dsmil", "max", "mean"])
def test_a_stack_learns_what_one_bag_after_another_does(name, folds, tmp_path, monkeypatch):
    settings = MilSettings(models=[name], seeds=2, epochs=1, max_bag=12)
    stacked = finished(tmp_path / "stacked", settings, folds)
    monkeypatch.setattr(schedule, "_MOST_SAMPLED_ROWS", 0)
    monkeypatch.setattr(passes, "vmap", None)
    one_by_one = finished(tmp_path / "one_by_one", settings, folds)
    np.testing.assert_allclose(stacked.prob_class1, one_by_one.prob_class1, atol=1e-4)


def test_a_weight_that_is_a_lone_number_shares_no_step_size_with_the_rest_of_its_stack(folds, tmp_path, monkeypatch):
    class Tempered(mean.Model):
        def __init__(self, dim, outputs):
            super().__init__(dim, outputs)
            self.temperature = torch.nn.Parameter(torch.ones(()))

        def forward(self, bag):
            return super().forward(bag._replace(features=bag.features / self.temperature))

    monkeypatch.setattr(mean, "Model", Tempered)
    settings = MilSettings(models=["mean"], seeds=3, epochs=1, max_bag=12, lr=0.1)
    stacked = finished(tmp_path / "stacked", settings, folds[:1])
    monkeypatch.setattr(Tempered, "takes_samples", False)
    one_by_one = finished(tmp_path / "one_by_one", settings, folds[:1])
    np.testing.assert_allclose(stacked.prob_class1, one_by_one.prob_class1, atol=1e-4)


@pytest.mark.parametrize("name", SAMPLED)
def test_a_row_that_counts_for_several_tiles_or_none_gives_what_those_would(name):
    torch.manual_seed(0)
    model = model_class(name)(6, 3).eval()
    for parameter in model.state_dict().values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    tiles, counts = torch.randn(4, 6), torch.tensor([1, 5, 2, 1])
    padded = Bag(torch.cat([tiles, tiles[:1]]), log_counts=torch.cat([counts, torch.zeros(1)]).log())

    logits, attention = model(padded)

    torch.testing.assert_close(logits, model(Bag(tiles.repeat_interleave(counts, 0))).logits)
    assert attention[-1] == 0


@pytest.mark.parametrize("kept", [0, 9, 24])
def test_rows_are_their_files_however_many_bags_the_device_holds(kept, folds):
    cases, rng = list(folds[0]), np.random.default_rng(0)
    store, numbers, rows = TileStore(cases, 16, "cpu"), rng.integers(24, size=(3, 5)), rng.integers(12, size=(3, 5, 4))
    store._kept = kept  # Only a GPU holds a part.
    stored = np.stack([read_features(case.files[0][0].path).values for case in cases])
    np.testing.assert_array_equal(store.rows(numbers, rows), stored[numbers[..., None], rows])


def test_a_weighed_sample_has_the_mean_of_its_bag():
    values, fixed = np.arange(50.0) ** 2, np.tile([49, 3, sampling.NO_TILE], (20_000, 1))
    rows, log_counts = sampling.draw_rows(np.full(len(fixed), 50), fixed, 4, 0, np.random.default_rng(0))
    assert (values[rows] * np.exp(log_counts)).sum(1).mean() == pytest.approx(values.sum(), rel=0.01)


def test_four_telling_tiles_among_two_thousand_are_found(tmp_path):
    """Every slide also has four tiles that are as unusual, and tell nothing."""
    rng = np.random.default_rng(0)
    splits = pd.DataFrame({"split": ["train"] * 32 + ["test"] * 20, "fold": 0})
    splits = splits.assign(slide_id=splits.index.astype(str), patient=splits.index, label=list("ab") * 26)
    for row in splits.itertuples():
        values = rng.standard_normal((2000, 16), np.float32)
        values[:4, :4] += 4 * (row.label == "b")
        values[4:8, 4:8] += 4
        write_bag(tmp_path / f"{row.slide_id}.h5", rng.permutation(values))
    features = feature_set({name: tmp_path / f"{name}.h5" for name in splits.slide_id})

    predictions = finished(tmp_path / "out", MilSettings(seeds=1), bags_of(splits, {0: [features]}))

    assert roc_auc_score(predictions.label, predictions.prob_b) > 0.98
    assert ((predictions.prob_b > 0.5) == (predictions.label == "b")).mean() >= 0.9


@pytest.mark.parametrize(
    ("kind", "oracle", "shape"),
    [(optimisers.Adam, torch.optim.Adam, 5), (optimisers.AdamByUnit, torch.optim.AdamW, (5, 1))],
)
def test_the_optimisers_are_pytorchs_where_a_unit_has_one_weight(kind, oracle, shape):
    ours, theirs = (torch.linspace(-1, 1, 5).reshape(shape).requires_grad_() for _ in range(2))
    optimiser, expected = kind([ours], 0.3), oracle([theirs], 0.1, weight_decay=0.3)
    for _ in range(3):
        (ours.exp() + theirs.exp()).sum().backward()
        optimiser.step(0.1)
        expected.step()
        expected.zero_grad()
    torch.testing.assert_close(ours, theirs)


def test_a_units_weights_move_in_proportion_to_their_gradients():
    weights = torch.zeros(2, 2, requires_grad=True)
    weights.grad = torch.tensor([[1.0, 7.0], [30.0, -30.0]])  # Their root mean squares are 5 and 30.
    optimisers.AdamByUnit([weights], 0).step(1)
    torch.testing.assert_close(weights.detach(), torch.tensor([[-0.2, -1.4], [-1, 1]]))


@pytest.mark.parametrize("kind", ["number", "rare class"])
def test_one_telling_feature_among_unrelated_ones_is_learnt_as_by_a_linear_model(kind, tmp_path):
    rng, is_number = np.random.default_rng(0), kind == "number"
    trained, dim = (70, 64) if is_number else (200, 32)
    rows = pd.DataFrame({"split": ["train"] * trained + ["val"] * 16 + ["test"] * 84, "fold": 0})
    every = np.where(rows.split == "train", 33, 2)
    truth = rng.normal(size=len(rows)) if is_number else 1.0 * (rows.index % every == 0)
    rows = rows.assign(slide_id=rows.index.map("{:03d}".format), patient=rows.index, label=truth.astype(str))
    values = rng.standard_normal((len(rows), 16, dim), np.float32)
    values[..., 0] += truth[:, None]
    for name, bag in zip(rows.slide_id, values, strict=True):
        write_bag(tmp_path / f"{name}.h5", bag)
    target = Number().fitted_to(rows[:trained]) if is_number else Classes.of(rows)
    bags = BagSet(rows=rows, target=target, levels=[feature_set({path.stem: path for path in tmp_path.glob("*.h5")})])

    ours = finished(tmp_path / "out", MilSettings(seeds=1), [bags]).set_index("slide_id")[target.columns[-1]]

    linear = make_pipeline(StandardScaler(), RidgeCV()).fit(values[:trained].mean(1), truth[:trained])
    score, right = r2_score if is_number else roc_auc_score, truth[-84:]
    assert score(right, ours[-84:]) > max(0.85, score(right, linear.predict(values[-84:].mean(1))) - 0.03)
    saved = Ensemble(read_model_folder(str(tmp_path / "out")))
    for at in (trained, len(rows) - 1):  # A validation case and a test case.
        verdict = saved.predict([[Features(values=values[at])]])
        assert verdict.estimates[-1] == pytest.approx(ours[rows.slide_id[at]], abs=1e-5)


def test_a_short_job_starts_no_ray(tmp_path):
    plant(tmp_path, slides=(8, 4, 4))[0].to_csv(tmp_path / "labels.csv", index=False)
    call = "wisemae_ray.mil(features='level0', labels='labels.csv', out='out', device='cpu')"
    script = f"import sys, wisemae_ray; print(({call} / 'metrics.csv').exists(), 'ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "True False\n"
