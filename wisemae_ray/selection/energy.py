"""Wavelet energy: the summed squares of the three detail bands of a one-level 2-D DWT."""

from functools import cache
from typing import Any

import numpy as np
import pywt

LUMA = (0.299, 0.587, 0.114)  # BT.601

Array = Any  # NumPy's or CuPy's.


def wavelet_energy(images: Array, wavelet: str = "db4") -> Array:
    """Return each image's sum of LH² + HL² + HH², as `pywt.dwt2(luma, wavelet, mode="symmetric")` gives them.

    Args:
        images: A NumPy or CuPy array on a scale of 0 to 255: RGB as (..., height, width, 3), or grey as
            (..., height, width).
        wavelet: Any discrete wavelet of PyWavelets.

    Returns:
        (...) float64, on the images' device.
    """
    return band_energies(images, wavelet).sum(axis=-1)


def band_energies(images: Array, wavelet: str = "db4") -> Array:
    """Return (..., 3) float64: the energies of the horizontal, vertical and diagonal details."""
    on_gpu = hasattr(images, "__cuda_array_interface__")
    if not on_gpu:
        images = np.asarray(images)
    image_axes = 3 if images.ndim >= 3 and images.shape[-1] == 3 else 2
    if images.ndim < 2 or 0 in images.shape[-image_axes:]:
        raise ValueError(f"Expected images as (..., height, width) or (..., height, width, 3), but got {images.shape}.")
    batch = images.reshape(-1, *images.shape[-image_axes:])
    if on_gpu:
        import cupy

        energies = energies_by_matrices(batch, wavelet, cupy)
    else:
        from wisemae_ray.selection.energy_kernel import energies_by_kernel

        energies = energies_by_kernel(batch, wavelet)
    return energies.reshape(*images.shape[:-image_axes], 3)


def energies_by_matrices(batch: Array, wavelet: str, xp: Any) -> Array:
    """The transform as two matrix products, which suits a GPU. `xp` is the batch's array module."""
    grey = batch.astype(xp.float32)
    if batch.ndim == 4:
        grey = grey[..., 0] * LUMA[0] + grey[..., 1] * LUMA[1] + grey[..., 2] * LUMA[2]
    count, height, width = grey.shape
    down, across = _transform_matrix(wavelet, height, xp), _transform_matrix(wavelet, width, xp)
    bands = down.T @ (grey.reshape(count * height, width) @ across).reshape(count, height, across.shape[1])
    halves = (bands * bands).reshape(count, 2, down.shape[1] // 2, 2, across.shape[1] // 2)
    energies = halves.sum(axis=4, dtype=xp.float64).sum(axis=2)
    return xp.stack([energies[:, 1, 0], energies[:, 0, 1], energies[:, 1, 1]], axis=1)


@cache
def _transform_matrix(wavelet: str, length: int, xp: Any) -> Array:
    """Return (length, coefficients): a row's product with it is the row's approximation, then its detail."""
    return xp.asarray(np.hstack(pywt.dwt(np.eye(length), wavelet, mode="symmetric")), dtype=xp.float32)
