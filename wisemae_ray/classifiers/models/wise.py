"""The paper's light gated attention. Its width of 64 is inferred from "approximately 100K" parameters."""

import torch
from torch import Tensor, nn

from wisemae_ray.classifiers.layers.attention import GatedAttention
from wisemae_ray.classifiers.model import Bag, MilModel, Prediction, over_tiles


class Model(MilModel):
    takes_samples = True
    fast_lr, noisy_lr = 3e-3, 1.2e-2
    evenness: Tensor  # The share of attention that is spread evenly. The outputs are linear in it.

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.attention = GatedAttention(dim, 64)
        self.head = nn.Linear(dim, classes)
        self.register_buffer("evenness", torch.zeros(()))  # The paper's recipe leaves it so.
        # Starting from even attention and no opinion, the heatmap shows what was learned and not what was drawn.
        for start in (self.attention.score.weight, self.head.weight, self.head.bias):
            nn.init.zeros_(start)

    def forward(self, bag: Bag) -> Prediction:
        weights = self.attention(bag.features, bag.log_counts)
        if not self.training:
            weights = weights.lerp(over_tiles(weights.new_zeros(weights.shape), bag.log_counts), self.evenness)
        return Prediction(self.head(weights @ bag.features)[0], weights[0])
