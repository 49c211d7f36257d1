"""An encoder under a linear head, and its optimiser."""

import math

import torch
from timm.layers import DropPath
from timm.models import VisionTransformer
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn

from wisemae_ray.encoders.backbone import Backbone

DROP_PATH = 0.1
HEAD_STD = 2e-5
WEIGHT_DECAY = 0.05
WARM_UP_SHARE = 0.05


class TileClassifier(nn.Module):
    """Maps tiles to logits. The head is linear, so their mean is the logits of a bag's mean feature."""

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(backbone.dim, classes)
        nn.init.normal_(self.head.weight, std=HEAD_STD)
        nn.init.zeros_(self.head.bias)
        if isinstance(backbone.model, VisionTransformer):
            blocks = backbone.model.blocks
            for block, rate in zip(blocks, torch.linspace(0, DROP_PATH, len(blocks)).tolist(), strict=True):
                block.drop_path1 = block.drop_path2 = DropPath(rate)

    def forward(self, tiles: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(tiles))
        return logits.float()

    def optimiser(self, layer_decay: float) -> torch.optim.AdamW:
        """Each group's `lr_scale` is its share of the head's rate."""
        encoder = self.backbone.model
        exempt = encoder.no_weight_decay() if hasattr(encoder, "no_weight_decay") else ()
        groups = param_groups_layer_decay(encoder, WEIGHT_DECAY, exempt, layer_decay=layer_decay)
        groups += [
            {"params": [self.head.weight], "weight_decay": WEIGHT_DECAY, "lr_scale": 1.0},
            {"params": [self.head.bias], "weight_decay": 0.0, "lr_scale": 1.0},
        ]
        return torch.optim.AdamW(groups, fused=True)


def rate_share(step: int, steps: int) -> float:
    """Return the share of the peak learning rate at a step from 0: a linear rise, then half a cosine."""
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
