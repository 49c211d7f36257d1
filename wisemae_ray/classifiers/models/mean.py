"""A linear layer on the mean of each feature."""

from torch import nn

from wisemae_ray.classifiers.model import Bag, MilModel, Prediction, tile_evidence


class Model(MilModel):
    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.head = nn.Linear(dim, classes)

    def forward(self, bag: Bag) -> Prediction:
        logits = self.head(bag.features.mean(0))
        return Prediction(logits, tile_evidence(self.head(bag.features), logits))
