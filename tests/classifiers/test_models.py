import math

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.classifiers import oracles
from wisemae_ray.classifiers.classifier import find_parents
from wisemae_ray.classifiers.layers import recompute
from wisemae_ray.classifiers.layers.nystrom import NystromAttention
from wisemae_ray.classifiers.model import Bag, model_class
from wisemae_ray.classifiers.models import wikg
from wisemae_ray.config.mil import MODEL_NAMES, levels_of
from wisemae_ray.precision import autocast
from wisemae_ray.workspace.features import Features

PARAMETERS = {
    "mean": 1_538,
    "max": 1_538,
    "wise": 100_035,
    "abmil": 513_887,
    "clam_sb": 659_719,
    "clam_mb": 659_976,
    "transmil": 2_541_074,
    "dtfd": 658_182,
    "dsmil": 119_556,
    "hagmil": 89_819_277,
    "wikg": 1_446_402,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_bag(tiles, dim, levels=1, device="cpu"):
    features = torch.randn(tiles, dim, device=device)
    if levels == 1:
        return Bag(features)
    coarser = random_bag(math.ceil(tiles / 4), dim, levels - 1, device)
    return Bag(features, coarser, torch.arange(tiles, device=device) // 4)


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def check_step_and_prediction(model, bag):
    assert gradients(model, model.train().loss(bag, 1)).isfinite().all()
    with torch.no_grad():
        logits, attention = model.eval()(bag)
    assert logits.isfinite().all()
    assert attention.shape == (len(bag.features),)
    assert attention.min() >= 0
    assert attention.sum().item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_parameter_counts_are_the_published_ones(name):
    with torch.device("meta"):
        model = model_class(name)(768, 2)
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETERS[name]


def test_gated_attention_worked_by_hand():
    model = model_class("wise")(2, 2).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    # The gate is sigmoid(0) = 1/2. Tile one scores 4 ln 3 x 1/2 x 1/2 = ln 3, and tile two 0.
    model.attention.content.weight[0, 0] = math.atanh(0.5)
    model.attention.score.weight[0, 0] = 4 * math.log(3)
    model.head.weight.copy_(torch.tensor([[4.0, 0.0], [0.0, 2.0]]))

    logits, attention = model(Bag(torch.tensor([[1.0, 0.0], [0.0, 2.0]])))

    assert attention.tolist() == pytest.approx([3 / 4, 1 / 4])
    assert logits.tolist() == pytest.approx([3, 1])

    model.eval().evenness.fill_(0.5)
    logits, attention = model(Bag(torch.tensor([[1.0, 0.0], [0.0, 2.0]])))
    assert attention.tolist() == pytest.approx([5 / 8, 3 / 8])
    assert logits.tolist() == pytest.approx([2.5, 1.5])


@pytest.mark.parametrize(("name", "expected"), [("mean", [2, 2]), ("max", [3, 6])])
def test_pooling_worked_by_hand(name, expected):
    model = model_class(name)(2, 2)
    model.head.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    assert model(Bag(torch.tensor([[1.0, 6.0], [3.0, -2.0]]))).logits.tolist() == expected


def test_clam_loss_worked_by_hand():
    model = model_class("clam_sb")(4, 2).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    # All logits are 0: the bag costs ln 2, and each tile ln(1 + e) once the wrong logit has its margin.
    assert model.loss(random_bag(5, 4), 0).item() == pytest.approx(0.7 * math.log(2) + 0.3 * math.log(1 + math.e))
    assert model.loss(random_bag(1, 4), 0).item() == pytest.approx(0.7 * math.log(2))


@pytest.mark.parametrize(
    ("name", "subtyping"), [*((name, False) for name in oracles.ORACLES), ("clam_sb", True), ("clam_mb", True)]
)
def test_logits_loss_and_gradients_follow_the_papers(name, subtyping):
    model = model_class(name)(12, 3).eval()
    model.subtyping = subtyping
    for parameter in model.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.3)  # Zeros would hide all that lies behind them.
    bag = random_bag(23, 12)
    logits, loss = oracles.ORACLES[name](model, bag.features, 2)

    torch.testing.assert_close(model(bag).logits.softmax(0), logits.softmax(0))
    torch.testing.assert_close(model.loss(bag, 2), loss)
    torch.testing.assert_close(gradients(model, model.loss(bag, 2)), gradients(model, loss), atol=2e-5, rtol=1e-3)


def test_hagmil_follows_its_paper(narrow_hagmil, monkeypatch):
    monkeypatch.setattr(narrow_hagmil, "PARENTS_IN_EVALUATION", 5)
    model = narrow_hagmil.Model(12, 3).eval()
    bag = random_bag(7 * 16, 12, levels=3)
    logits, loss = oracles.hagmil(model, [bag.features, bag.coarser.features, bag.coarser.coarser.features], 1, top=5)

    torch.testing.assert_close(model(bag).logits, logits)
    torch.testing.assert_close(gradients(model, model.loss(bag, 1)), gradients(model, loss), atol=2e-5, rtol=1e-3)
    assert model(bag).attention.count_nonzero() == 20


def test_hagmil_keeps_tiles_that_have_no_parent(narrow_hagmil):
    model = narrow_hagmil.Model(4, 2)
    nothing = Bag(torch.empty(0, 4))
    partly = Bag(
        torch.randn(6, 4), Bag(torch.randn(1, 4), nothing, torch.tensor([0])), torch.tensor([0, 0, 1, 1, 0, 1])
    )
    wholly = Bag(torch.randn(6, 4), Bag(torch.empty(0, 4), nothing, torch.empty(0).long()), torch.zeros(6).long())
    for bag in (partly, wholly):
        check_step_and_prediction(model, bag)
        assert model(bag).attention.count_nonzero() == 6


@pytest.mark.parametrize(("fine_px", "coarse_px"), [(224, 448), (171, 341)])
def test_a_parent_is_the_tile_over_the_centre(fine_px, coarse_px):
    rng = np.random.default_rng(0)
    fine, coarse = (
        Features(
            values=np.empty((count, 1)),
            coords=rng.permutation(np.argwhere(np.ones((side, side))))[:count] * px,
            size_px=px,
        )
        for count, side, px in ((300, 20, fine_px), (60, 10, coarse_px))
    )
    offsets = (fine.coords + fine_px // 2)[:, None] - coarse.coords
    inside = ((offsets >= 0) & (offsets < coarse_px)).all(2)
    np.testing.assert_array_equal(find_parents(fine, coarse), np.where(inside.any(1), inside.argmax(1), 60))


@pytest.mark.parametrize("tokens", [1, 2, 15, 16, 17, 70, 300])
def test_nystrom_attention_equals_the_whole_matrices(tokens):
    layer = NystromAttention(32, dropout=0.1).eval()
    layer.qkv.weight.data *= 3
    values = torch.randn(tokens, 32)
    expected, attention = oracles.nystrom(layer, values)
    output, first_row = layer(values)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(first_row, attention[0], atol=1e-4, rtol=1e-4)
    ours, theirs = (gradients(layer, result.square().mean()) for result in (output, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_smallest_bags_work_with_many_classes(name, bfloat16, narrow_hagmil):
    model = model_class(name)(8, 7)
    model.subtyping = True
    for tiles in (1, 2, 3, 5, 17):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            check_step_and_prediction(model, random_bag(tiles, 8, levels_of(name)))


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.values = max([self.values, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


@pytest.mark.parametrize("name", ["clam_mb", "dsmil", "dtfd", "transmil", "wikg"])
def test_no_tensor_grows_as_the_square_of_the_bag(name):
    with FakeTensorMode(), LargestTensor() as largest:
        model_class(name)(768, 2).loss(random_bag(200_000, 768), 0).backward()
    assert 200_000 * 512 <= largest.values <= 200_000 * 2100


@pytest.mark.parametrize("name", ["transmil", "wikg", "hagmil"])
def test_the_paths_for_large_bags_give_the_same_gradients(name, narrow_hagmil, monkeypatch):
    model = model_class(name)(8, 2).train(name != "wikg")  # WiKG's blocks draw their dropout in another order.
    bag = random_bag(40, 8, levels_of(name))
    torch.manual_seed(1)
    expected = gradients(model, model.loss(bag, 0))
    monkeypatch.setattr(recompute, "LARGE_VALUES", 1)
    monkeypatch.setattr(wikg, "TILES_AT_ONCE", 7)
    monkeypatch.setattr(wikg, "SCORES_AT_ONCE", 200)
    torch.manual_seed(1)
    torch.testing.assert_close(gradients(model, model.loss(bag, 0)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_bag_of_200_000_tiles_works(name):
    tiles = 40_000 if name == "wikg" else 200_000  # WiKG's time does grow as the square. A GPU test gives it all.
    with autocast("cpu"):
        check_step_and_prediction(model_class(name)(16, 2), random_bag(tiles, 16, levels_of(name)))
