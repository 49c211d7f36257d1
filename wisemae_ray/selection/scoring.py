"""The band energies of a slide's regions, each worked out once."""

from dataclasses import dataclass, field

import numpy as np

from wisemae_ray.selection.energy import band_energies
from wisemae_ray.slides.pyramid import Slide
from wisemae_ray.slides.squares import BLOCK_BYTES, read_squares
from wisemae_ray.slides.storage import Heartbeat


@dataclass(frozen=True, kw_only=True)
class Scorer:
    wavelet: str
    device: str
    _bands: dict[tuple[int, int], list[float]] = field(default_factory=dict)

    def take(self, corners: np.ndarray, images: np.ndarray) -> None:
        """Score the (regions, size, size, 3) images of the regions at level-0 `corners`."""
        if self.device != "cpu":
            import cupy

            images = cupy.asarray(images)
        self._bands.update(zip(map(tuple, corners.tolist()), band_energies(images, self.wavelet).tolist(), strict=True))

    def bands(
        self, slide: Slide, corners: np.ndarray, region_px: int, size: int, *, threads: int, heartbeat: Heartbeat
    ) -> np.ndarray:
        """Return (regions, 3) energies, reading the regions that have not been taken yet."""
        places = list(map(tuple, corners.tolist()))
        unread = corners[np.array([place not in self._bands for place in places], bool)]

        def take(span: slice, images: np.ndarray) -> None:
            self.take(unread[span], images)

        block_bytes = BLOCK_BYTES * (1 if self.device == "cpu" else 4)  # Each call to the GPU has a fixed cost.
        list(
            read_squares(
                slide, unread, region_px, size, take, threads=threads, heartbeat=heartbeat, block_bytes=block_bytes
            )
        )
        return np.array([self._bands[place] for place in places]).reshape(-1, 3)
