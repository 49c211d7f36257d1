import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import ks_2samp
from skimage.color import hed_from_rgb, rgb_from_hed
from torchvision.transforms import RandomResizedCrop

from benchmarks.tile_shards import draw_tile
from wisemae_ray.pretraining.augmentation import View, draw_views, render
from wisemae_ray.pretraining.method import ViewGroup

TILE = draw_tile(np.random.default_rng(0), 64)


def rendered(view):
    return render([TILE], [view], 64)[0]


def views(count, px=64, min_crop=0.2, stain_jitter=0.0, **more):
    return draw_views(
        np.random.default_rng(0), count, slice(None), px, ViewGroup(1, px, min_crop, stain_jitter, **more)
    )


def test_the_symmetries_are_all_eight_flips_and_turns():
    expected = {np.rot90(tile, turns).tobytes() for tile in (TILE, TILE[::-1]) for turns in range(4)}

    assert {rendered(view).tobytes() for view in views(100, min_crop=1.0)} == expected


@pytest.mark.parametrize("symmetry", range(8))
def test_tiles_rendered_together_are_as_they_are_alone(symmetry):
    tiles = [draw_tile(np.random.default_rng(seed), 64) for seed in range(3)]
    alike = [view._replace(symmetry=symmetry) for view in views(3, stain_jitter=0.1)]

    together = render(tiles, alike, 64)

    np.testing.assert_array_equal(together, [render([t], [v], 64)[0] for t, v in zip(tiles, alike, strict=True)])


def test_a_crop_is_resized_as_torch_resizes_it():
    crop = torch.from_numpy(TILE[5:45, 20:51]).permute(2, 0, 1)[None].float()
    expected = F.interpolate(crop, size=64, mode="bicubic").clamp(0, 255)[0].permute(1, 2, 0).numpy()

    actual = rendered(View(top=5, left=20, height=40, width=31, symmetry=0, stain=None))

    assert np.abs(actual - expected).max() < 1


def test_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image = torch.empty(3, 224, 224)
    expected = np.array([RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)])

    actual = np.array([view[:4] for view in views(3000, px=224)])

    assert (actual[:, :2] + actual[:, 2:]).max() == 224
    assert ks_2samp(actual, expected).pvalue.min() > 0.001


def test_stain_jitter_scales_and_shifts_each_stain_alone():
    def stains(tile):
        return -np.log(tile.reshape(-1, 3) / 255) @ hed_from_rgb

    for view in views(5, stain_jitter=0.1):
        jittered = rendered(View(0, 0, 64, 64, 0, view.stain))

        # scikit-image's stains on both sides of the map leave it diagonal.
        scales = hed_from_rgb.T @ view.stain[:, :3] @ rgb_from_hed.T
        shifts = -view.stain[:, 3] @ hed_from_rgb
        np.testing.assert_allclose(scales, np.eye(3) * np.diag(scales), atol=1e-9)
        assert 0 < np.abs([np.diag(scales) - 1, shifts]).max() <= 0.1
        expected = 255 * np.exp(-(stains(TILE) * np.diag(scales) + shifts) @ rgb_from_hed)
        assert np.abs(jittered.reshape(-1, 3) - expected.clip(0, 255)).max() < 0.51


def test_colour_jitter_mixes_the_channels_within_its_bounds_and_turns_its_share_grey():
    drawn = views(2000, colour_jitter=0.4)
    maps = np.array([view.colour for view in drawn])
    is_grey = np.ptp(maps, axis=1).max(axis=1) == 0

    assert is_grey.mean() == pytest.approx(0.4, abs=0.04)
    bounds = [[0.4, 0.14, 0.14, 15.3], [0.14, 0.4, 0.14, 15.3], [0.14, 0.14, 0.4, 15.3]]
    np.testing.assert_allclose(np.abs(maps[~is_grey] - np.eye(3, 4)).max(axis=0), bounds, rtol=0.02)
    for colour in maps[:8]:
        expected = (TILE @ colour[:, :3].T + colour[:, 3]).clip(0, 255)
        assert np.abs(rendered(View(0, 0, 64, 64, 0, None, colour)) - expected).max() < 0.8
