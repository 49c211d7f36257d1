"""What is kept of the training slides' features: their scale, and how far a slide usually lies from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wisemae_ray.workspace.moments import BLOCK_VALUES, Moments

_LEAST_SPREAD = 1e-3  # Of the median feature's. A channel that is almost dead must not be blown up.
_LEAST_SLIDE_SPREAD = 0.1  # In standard deviations of tiles.
_UNFAMILIAR_MARGIN = 1.5


class Scaler(nn.Module):
    """Standardises features as the training tiles were, discounts sites, and knows the training slides' spread."""

    scale: Tensor
    shift: Tensor
    slide_centre: Tensor
    slide_spread: Tensor
    usual_distance: Tensor
    site_axes: Tensor  # (axes, dim), at right angles. Features lose the square of its length along each.

    def __init__(self, dim: int) -> None:
        super().__init__()
        for name in ("scale", "shift", "slide_centre", "slide_spread"):
            self.register_buffer(name, torch.ones(dim))
        self.register_buffer("usual_distance", torch.ones(()))
        self.register_buffer("site_axes", torch.zeros(0, dim))

    def fit(self, bags: Sequence[Moments]) -> None:
        tiles = [bag.tiles for bag in bags]
        means = np.stack([bag.mean for bag in bags])
        mean = np.average(means, axis=0, weights=tiles)
        within = np.average([bag.variance for bag in bags], axis=0, weights=tiles)
        spread = np.sqrt(within + np.average((means - mean) ** 2, axis=0, weights=tiles))
        varies = spread > 1e-7 * np.abs(mean)
        scale = np.zeros_like(spread)
        if varies.any():
            scale[varies] = 1 / np.maximum(spread[varies], _LEAST_SPREAD * np.median(spread[varies]))
        self.scale.copy_(torch.from_numpy(scale))
        self.shift.copy_(torch.from_numpy(-mean * scale))

        slides = torch.from_numpy((means - mean) * scale).to(self.scale)
        self.slide_centre.copy_(slides.mean(0))
        self.slide_spread.copy_(slides.std(0, correction=0).clamp(min=_LEAST_SLIDE_SPREAD))
        self.usual_distance.copy_((_UNFAMILIAR_MARGIN * self._distance(slides).max()).clamp(min=1))

    def forward(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Take stored (..., dim) values on this module's device to a model's input."""
        if not values.is_cpu or values.numel() <= BLOCK_VALUES:
            return standardised(values, self.scale, self.shift, self.site_axes, dtype)
        result = torch.empty_like(values, dtype=dtype)
        step = max(1, BLOCK_VALUES // values[0].numel())
        for block, target in zip(values.split(step), result.split(step), strict=True):
            target.copy_(standardised(block, self.scale, self.shift, self.site_axes, dtype))
        return result

    def distance(self, values: np.ndarray) -> float:
        """How far a stored bag's mean lies from the training slides'. Above 1, it is unlike any of them."""
        mean = torch.from_numpy(values.mean(0, dtype=np.float64)).to(self.scale)
        return float(self._distance(mean * self.scale + self.shift) / self.usual_distance)

    def _distance(self, slides: Tensor) -> Tensor:
        return ((slides - self.slide_centre) / self.slide_spread).square().mean(-1).sqrt()


def standardised(values: Tensor, scale: Tensor, shift: Tensor, site_axes: Tensor, dtype: torch.dtype) -> Tensor:
    """What a Scaler does. With a leading dimension on all, it does so for several models at once."""
    tiles = torch.addcmul(shift, values, scale).to(dtype)
    if not site_axes.numel():
        return tiles
    axes = site_axes.to(dtype)
    return tiles.sub_(tiles @ axes.mT @ axes)
