"""AdamW, or Muon for the weight matrices and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wisemae_ray.config.pretrain import PretrainSettings

_MOMENTUM = 0.9
_ADAMW_RMS = 0.2  # Of a typical update. Matching it lets both optimisers share one rate (Liu et al. 2025).
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Five rounds take all but the least singular values near 1 (Jordan et al. 2024).


class Optimiser:
    def __init__(
        self,
        trained: Mapping[str, nn.Parameter],
        rate_shares: Mapping[str, float],
        settings: PretrainSettings,
        dtype: torch.dtype,
    ) -> None:
        grouped = defaultdict(list)
        for name, parameter in trained.items():
            is_matrix = parameter.ndim > 1 and len(parameter) > 1  # Tokens and positions are (1, n, width).
            uses_muon = is_matrix and settings.optimiser == "muon"
            grouped[uses_muon, rate_shares.get(name, 1.0), parameter.ndim > 1].append(parameter)
        adamw, muon = (
            [
                {"params": parameters, "share": share, "weight_decay": settings.weight_decay * decays}
                for (uses_muon, share, decays), parameters in grouped.items()
                if uses_muon == wanted
            ]
            for wanted in (False, True)
        )
        self._parts: list[torch.optim.Optimizer] = [torch.optim.AdamW(adamw, betas=(0.9, 0.95), fused=True)]
        if muon:
            self._parts.append(Muon(muon, {"dtype": dtype}))
            self._parts[1].state = self._parts[0].state
        self.state = self._parts[0].state  # By parameter.

    def zero_grad(self) -> None:
        for part in self._parts:
            part.zero_grad(set_to_none=False)

    def step(self, lr: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = lr * group["share"]
            part.step()


class Muon(torch.optim.Optimizer):
    """Unlike torch's, this takes convolutions, does matrices of one shape at once, and can do without bfloat16."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                alike[parameter.shape].append(parameter)
            for parameters in alike.values():
                directions = torch.stack([self._nesterov(parameter) for parameter in parameters]).flatten(2)
                rate = group["lr"] * _ADAMW_RMS * max(directions.shape[1:]) ** 0.5
                for parameter, update in zip(parameters, _orthogonal(directions, group["dtype"]), strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view_as(parameter), alpha=rate)

    def _nesterov(self, parameter: Tensor) -> Tensor:
        assert parameter.grad is not None
        if not (state := self.state[parameter]):
            state["momentum"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - _MOMENTUM), _MOMENTUM)


def _orthogonal(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    is_tall, (a, b, c) = matrices.shape[1] > matrices.shape[2], _QUINTIC
    wide = torch.nn.functional.normalize(matrices.mT if is_tall else matrices, dim=(1, 2)).to(dtype)  # type: ignore[arg-type]
    for _ in range(5):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if is_tall else wide
