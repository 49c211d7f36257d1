"""Wavelet energy of 224 px RGB regions with db4, beside PyWavelets on one core."""

import timeit

import numpy as np

from benchmarks.figures import Figure, main
from benchmarks.tile_peers import pywavelets_energy
from wisemae_ray.selection.energy import wavelet_energy


def measure(device: str, quick: bool) -> list[Figure]:
    """Time the fused kernel, and on a GPU the matrix products."""
    images = np.random.default_rng(0).integers(0, 256, (32, 224, 224, 3), dtype=np.uint8)

    def rate(work, count: int = len(images)) -> float:
        work()
        return count / min(timeit.repeat(work, number=1, repeat=3 if quick else 50))

    kernel = rate(lambda: wavelet_energy(images))
    peer = rate(lambda: [pywavelets_energy(image) for image in images])
    figures = [Figure(name="wavelet energy", unit="regions/s", ours=kernel, peer=peer, peer_name="PyWavelets", goal=10)]
    if device == "cuda":
        import cupy

        resident = cupy.asarray(np.tile(images, (32, 1, 1, 1)))
        rates = {
            "from host memory": rate(lambda: wavelet_energy(cupy.asarray(images)).get()),
            "already on the GPU": rate(lambda: wavelet_energy(resident).get(), len(resident)),
        }
        figures += [
            Figure(
                name=f"wavelet energy, CuPy, {where}",
                unit="regions/s",
                ours=ours,
                peer=kernel,
                peer_name="our kernel, one core",
            )
            for where, ours in rates.items()
        ]
    return figures


if __name__ == "__main__":
    main(measure)
