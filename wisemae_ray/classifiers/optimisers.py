"""Each recipe's optimiser. PyTorch's own classes import its compiler, which takes as long as many a whole training.

A step updates the weights that have gradients, and clears those.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class Adam:
    def __init__(self, parameters: list[Tensor], weight_decay: float) -> None:
        self._weight_decay = weight_decay
        self._states = [(own, torch.zeros_like(own), torch.zeros_like(own), own.new_zeros(())) for own in parameters]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        states = [(*state, state[0].grad) for state in self._states if state[0].grad is not None]
        weights, means, squares, steps, gradients = map(list, zip(*states, strict=True))
        adam(
            *(weights, gradients, means, squares, [], steps),
            fused=True,
            amsgrad=False,
            beta1=_BETA1,
            beta2=_BETA2,
            lr=rate,
            weight_decay=self._weight_decay,
            eps=_EPSILON,
            maximize=False,
        )
        for own in weights:
            own.grad = None


class AdamByUnit:
    """AdamW with one step size for all of a unit's weights, as in Adam-mini (Zhang et al. 2024).

    Adam moves every weight about as far, so in a short training the one feature that tells gains no more weight than
    the many that do not. Here a unit's weights move in proportion to their gradients.
    """

    def __init__(self, parameters: list[Tensor], weight_decay: float, stacked: bool = False) -> None:
        """If `stacked`, the first axis of each parameter runs over models, which must share no step size."""
        self._weight_decay, self._steps, self._stacked = weight_decay, 0, stacked
        self._states = [(own, torch.zeros_like(own), torch.zeros_like(self._lengths(own))) for own in parameters]

    def _lengths(self, values: Tensor) -> Tensor:
        """A unit lies along the last axis, and a weight that is a lone number is a unit by itself."""
        return torch.linalg.vector_norm(values, dim=-1, keepdim=True) if values.ndim > self._stacked else values.abs()

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._steps += 1
        for weights, mean, square in self._states:
            if (gradient := weights.grad) is None:
                continue
            mean.lerp_(gradient, 1 - _BETA1)
            length = self._lengths(gradient)
            square.mul_(_BETA2).addcmul_(length, length, value=(1 - _BETA2) / (gradient.numel() // length.numel()))
            size = (square / (1 - _BETA2**self._steps)).sqrt_().add_(_EPSILON)
            weights.mul_(1 - rate * self._weight_decay).addcdiv_(mean, size, value=-rate / (1 - _BETA1**self._steps))
            weights.grad = None
