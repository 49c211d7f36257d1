import numpy as np
import pandas as pd
import pytest
import pywt

from tests.drawn_slides import source_of, tissue_on_glass, write_slide
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.selection.bags import open_bag
from wisemae_ray.selection.energy import wavelet_energy
from wisemae_ray.selection.regions import select_regions

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("wavelet", ["haar", "db4", "sym5", "coif17"])
def test_cupy_energy_matches_pywavelets(wavelet):
    cupy = pytest.importorskip("cupy")
    images = np.random.default_rng(0).integers(0, 256, (3, 101, 224, 3), dtype=np.uint8)
    _, details = pywt.dwt2(images @ [0.299, 0.587, 0.114], wavelet)

    energy = wavelet_energy(cupy.asarray(images), wavelet)

    np.testing.assert_allclose(energy.get(), np.square(details).sum(axis=(0, 2, 3)), rtol=1e-5)


def test_cuda_selects_what_the_cpu_selects(tmp_path):
    pytest.importorskip("cupy")
    source = source_of(write_slide(tmp_path / "slide.svs", tissue_on_glass(), "aperio-jpeg"))

    pd.testing.assert_frame_equal(select_regions(source, device="cuda"), select_regions(source), rtol=1e-5)


@pytest.mark.parametrize(("layout", "name"), [("generic", "slide.tif"), ("aperio-jpeg", "slide.svs")])
def test_cucim_on_the_gpu_gives_the_tiles_that_the_cpu_gives(tmp_path, layout, name):
    pytest.importorskip("cucim")
    source = source_of(write_slide(tmp_path / name, tissue_on_glass(), layout))

    def tiles(reader, device):
        settings = TileSettings(reader=reader)
        with open_bag(source, settings, bag="all", tile_px=224, seed=0, threads=2, device=device) as bag:
            return bag.read(np.arange(len(bag.coords))).astype(int)

    assert np.abs(tiles("cucim", "cuda") - tiles("tifffile", "cpu")).mean(axis=(1, 2, 3)).max() < 4
