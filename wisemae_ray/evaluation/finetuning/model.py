"""An encoder under a linear head, and its optimiser."""

from collections import defaultdict

import torch
from timm.layers import DropPath
from timm.models import VisionTransformer, group_parameters
from torch import Tensor, nn

from wisemae_ray.encoders.backbone import Backbone

DROP_PATH = 0.1
HEAD_STD = 2e-5
WEIGHT_DECAY = 0.05
_TOP_LAYER = ("norm.", "fc_norm.", "head.", "fc.", "classifier.")  # timm's names for the last norm and the head.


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
        named = dict(encoder.named_parameters()) | dict(self.head.named_parameters("new_head"))
        numbered = group_parameters(encoder, encoder.group_matcher(coarse=False), reverse=True)
        layers = {name: layer for name, layer in numbered.items() if not name.startswith(_TOP_LAYER)}
        top = max(layers.values()) + 1
        exempt = encoder.no_weight_decay() if hasattr(encoder, "no_weight_decay") else ()
        groups = defaultdict(list)
        for name, parameter in named.items():
            groups[top - layers.get(name, top), parameter.ndim > 1 and name not in exempt].append(parameter)
        return torch.optim.AdamW(
            [
                {"params": parameters, "lr_scale": layer_decay**depth, "weight_decay": WEIGHT_DECAY * decays}
                for (depth, decays), parameters in groups.items()
            ],
            fused=True,
        )
