"""LoRA (Hu et al. 2022): a frozen weight plus the product of two thin matrices, which alone are trained.

It is a parametrisation of the weight, and no wrapper of the layer, since some of timm's blocks read weights directly.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class LowRankUpdate(nn.Module):
    def __init__(self, weight: Tensor, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        # Scaled so that, for one learning rate, the weight moves about as fast at any rank.
        self.down = nn.Parameter(torch.randn(rank, inputs, generator=generator) / rank**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return torch.addmm(weight, self.up, self.down)


def add_low_rank_updates(blocks: nn.Module, rank: int, generator: torch.Generator) -> None:
    for layer in [module for module in blocks.modules() if isinstance(module, nn.Linear)]:
        weight = layer.weight.detach()
        del layer.weight
        layer.register_buffer("weight", weight)
        parametrize.register_parametrization(layer, "weight", LowRankUpdate(weight, rank, generator))
        # The frozen weights are those of pretrain.init, so checkpoints leave them out.
        layer.get_submodule("parametrizations.weight").register_buffer("original", weight, persistent=False)


@torch.no_grad()
def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the state of the plain model that computes the same."""
    plain = {name: value.clone() for name, value in model.state_dict().items() if ".parametrizations." not in name}
    updated = {name: layer for name, layer in model.named_modules() if parametrize.is_parametrized(layer)}
    return plain | {f"{name}.weight": torch.as_tensor(layer.weight).cpu() for name, layer in updated.items()}
