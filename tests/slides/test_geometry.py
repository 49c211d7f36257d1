import numpy as np
import pytest

from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.errors import InputError
from wisemae_ray.slides.geometry import Geometry
from wisemae_ray.slides.tiff_layout import level_factor


@pytest.mark.parametrize(
    ("slide_mpp", "tile_px", "enlarged"),
    [
        (0.25, 224, False),
        (0.263, 224, False),
        (0.504, 112, True),
        (0.35, 160, True),
        (0.19, 295, False),
        (0.12, 448, False),
    ],
)
def test_tiles_snap_to_powers_of_two_only_when_near(slide_mpp, tile_px, enlarged):
    assert Geometry.of(slide_mpp, TileSettings()) == Geometry(tile_px=tile_px, region_px=4 * tile_px, enlarged=enlarged)


@pytest.mark.parametrize(("score_mpp", "tiles"), [(2.0, 8), (1.0, 4), (0.5, 2), (0.25, 1), (0.1, 1)])
def test_a_region_is_a_whole_number_of_tiles(score_mpp, tiles):
    assert Geometry.of(0.25, TileSettings(score_mpp=score_mpp)).region_px == 224 * tiles


def test_a_tile_is_always_near_the_wanted_microns():
    for mpp in np.random.default_rng(0).uniform(0.1, 2, 200):
        assert abs(Geometry.of(mpp, TileSettings()).tile_px * mpp / 56 - 1) <= 0.15


@pytest.mark.parametrize(
    ("base", "size", "factor"),
    [
        ((46000, 32914), (11500, 8228), 4),
        ((8191, 8191), (63, 63), 128),  # The ratio is 130.
        ((9000, 6000), (3000, 2000), 3),
        ((10000, 10000), (4000, 4000), None),
        ((97792, 221184), (3072, 7168), 32),  # Padded to 512.
        ((97792, 221184), (1536, 3584), 64),
        ((8192, 8192), (512, 512), 16),
        ((4096, 4096), (512, 512), None),  # By 8, or by 16 and padded.
        ((7680, 7680), (512, 512), None),  # By 15, or by 16 and padded.
        ((46000, 32914), (1280, 431), None),  # A macro photograph.
    ],
)
def test_level_factors_are_whole_or_unknown(base, size, factor):
    assert level_factor(base, size, (512, 512), finer=[1, 4]) == factor


@pytest.mark.parametrize("wrong", [{"wavelet": "morl"}, {"wavelet": "db44"}, {"score_mpp": 100}, {"keep": 0}])
def test_wrong_settings_are_named(wrong):
    with pytest.raises(InputError, match=f"tiles.{next(iter(wrong))}"):
        TileSettings(**wrong)
