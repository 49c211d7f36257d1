import os
import subprocess
import sys

import numpy as np
import pytest
import pywt

from tests.drawn_slides import tissue
from wisemae_ray.selection.energy import band_energies, energies_by_matrices, wavelet_energy


def expected_bands(grey, wavelet):
    _, details = pywt.dwt2(grey.astype(np.float64), wavelet, mode="symmetric")
    return np.square(details).sum(axis=(-2, -1)).T


@pytest.mark.parametrize("shape", [(224, 224), (37, 131), (5, 2)])
def test_kernel_and_matrices_match_pywavelets_for_every_wavelet(shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
    # Smooth pixels have small details beside a large mean, which is what tries float32.
    images = np.stack([noise, tissue(224, 224)[: shape[0], : shape[1]]]) if min(shape) > 8 else noise[None]
    for wavelet in pywt.wavelist(kind="discrete"):
        expected = expected_bands(images @ [0.299, 0.587, 0.114], wavelet)
        tolerance = 1e-5 * expected.sum(axis=1, keepdims=True)

        assert (np.abs(band_energies(images, wavelet) - expected) <= tolerance).all(), wavelet
        assert (np.abs(energies_by_matrices(images, wavelet, np) - expected) <= tolerance).all(), wavelet


def test_haar_energy_of_a_stripe_worked_out_by_hand():
    # Each of the four 2 x 2 blocks has one detail: (10 + 10 - 0 - 0) / 2.
    assert wavelet_energy(np.tile([0, 10], (4, 2)), "haar") == pytest.approx(4 * 10**2)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32, np.float64])
def test_grey_and_rgb_of_any_type_and_strides_keep_their_leading_axes(dtype):
    images = np.random.default_rng(1).integers(0, 256, (2, 4, 30, 44, 3)).astype(dtype)[:, :, ::-1, ::2]

    for given, grey in ((images, images @ [0.299, 0.587, 0.114]), (images[..., 0], images[..., 0])):
        np.testing.assert_allclose(wavelet_energy(given), expected_bands(grey, "db4").sum(axis=-1).T, rtol=1e-5)
    assert wavelet_energy(images[0, :0]).shape == (0,)


def test_a_shape_that_is_no_image_is_refused():
    with pytest.raises(ValueError, match=r"got \(5,\)"):
        wavelet_energy(np.zeros(5))


def test_the_first_run_after_installing_gives_the_same_bits_as_later_ones(tmp_path):
    script = (
        "import numpy as np, wisemae_ray; images = np.random.default_rng(0).integers(256, size=(32, 224, 224, 3));"
        "print(wisemae_ray.wavelet_energy(images.astype('u1')).tobytes().hex())"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    compiled, cached = (subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2))

    assert compiled == cached and any(tmp_path.iterdir())
