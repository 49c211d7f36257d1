import math

import pytest
import timm
import torch
from upath import UPath

from benchmarks.usual_mae import counterparts, normalise, usual_loss, usual_model
from tests.pretraining.helpers import PX, random_batch, tiny
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.pretraining.method import build_method
from wisemae_ray.pretraining.transformer import position_table


def perturbed_method(settings, px=PX):
    """Biases and norms start at 0 and 1, where mixing them up would not show."""
    method = build_method(settings, px, tiles=1, seed=0)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in method.model.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return method


def perturbed_autoencoder(settings, px=PX):
    return perturbed_method(settings, px).model.autoencoder


@pytest.mark.parametrize(
    ("px", "changes"),
    [(224, {}), (64, {"norm_pix": True, "mask_ratio": 0.6}), (48, {"mask_ratio": 0.85, "decoder_depth": 1})],
)
@pytest.mark.parametrize("instructions", ["AVX512", "AVX2"])
def test_loss_and_gradients_equal_those_of_transformers(monkeypatch, px, changes, instructions):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": True})  # Made by AMD.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    ours = perturbed_autoencoder(tiny(**{"width": 128, "decoder_width": 64, "decoder_depth": 2} | changes), px)
    theirs = usual_model(ours)
    batch = random_batch(3, px=px)
    pixels, shuffle = batch.views[0][:, 0], batch.masks[:, 0]

    loss, expected = ours(pixels, shuffle).error / 3, usual_loss(theirs, pixels, shuffle)
    loss.backward()
    expected.backward()

    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    pairs = counterparts(ours, theirs)
    assert len(pairs) == len(list(ours.parameters()))
    for parameter, joined in pairs:
        gradient = torch.cat([their.grad for their in joined])
        assert (parameter.grad - gradient).norm() < 1e-4 * gradient.norm()


def test_vit_base_has_the_published_number_of_parameters():
    model = build_method(PretrainSettings(), 224, tiles=1, seed=0).model.autoencoder

    assert sum(p.numel() for p in model.encoder.parameters()) == 85_647_360
    assert sum(p.numel() for p in model.parameters()) == 99_046_144
    assert model.shape.flops_per_view == pytest.approx(42e9, rel=0.03)


def test_positions_list_the_column_before_the_row():
    table = position_table(patches=9, width=8)[0]

    column, row = 2, 1
    expected = [f(place * w) for place in (column, row) for f in (math.sin, math.cos) for w in (1, 0.01)]
    assert table[1 + 3 * row + column].tolist() == pytest.approx(expected)
    assert not table[0].any()


@pytest.mark.parametrize(("px", "width"), [(224, 96), (48, 128)])
def test_timm_loads_the_folder_and_gives_our_features(tmp_path, px, width):
    method = perturbed_method(tiny(width=width), px)
    pixels = random_batch(2, px=px).views[0][:, 0]
    method.export(UPath(tmp_path), TileLook(0.5, PX))

    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()

    ours = method.features(pixels)
    torch.testing.assert_close(loaded(normalise(pixels.permute(0, 3, 1, 2))), ours, rtol=1e-4, atol=1e-4)
    assert tuple(loaded.pretrained_cfg["input_size"]) == (3, px, px)
