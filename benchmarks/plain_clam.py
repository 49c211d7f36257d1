"""The peer of benchmarks/mil.py: CLAM-SB as it is usually trained, from stock layers and in float32."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import torch
from torch import Tensor, nn
from torch.nn import functional as F

Slides = Sequence[tuple[Path, int]]


class PlainClam(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(dim, 512), nn.ReLU(), nn.Dropout(0.25))
        self.content = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.score = nn.Linear(256, 1)
        self.head = nn.Linear(512, 2)
        self.instance_heads = nn.ModuleList([nn.Linear(512, 2), nn.Linear(512, 2)])

    def forward(self, bag: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tiles = self.project(bag)
        weights = self.score(self.content(tiles) * self.gate(tiles))[:, 0].softmax(0)
        return self.head(weights @ tiles), tiles, weights

    def loss(self, bag: Tensor, label: int) -> Tensor:
        logits, tiles, weights = self(bag)
        chosen = tiles[torch.cat([weights.topk(8).indices, weights.topk(8, largest=False).indices])]
        targets = (torch.arange(16, device=bag.device) < 8).long()
        instances = F.cross_entropy(self.instance_heads[label](chosen) + 1 - F.one_hot(targets, 2), targets)
        return 0.7 * -logits.log_softmax(0)[label] + 0.3 * instances


def load(path: Path, device: str) -> Tensor:
    with h5py.File(path) as file:
        return torch.from_numpy(file["features"][()]).to(device)


def train(training: Slides, validation: Slides, dim: int, epochs: int, lr: float, device: str) -> PlainClam:
    torch.manual_seed(0)
    model = PlainClam(dim).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr, weight_decay=1e-5, fused=True)
    best_loss, best_weights = torch.inf, {}
    for _ in range(epochs):
        model.train()
        for index in torch.randperm(len(training)).tolist():
            path, label = training[index]
            model.loss(load(path, device), label).backward()
            optimiser.step()
            optimiser.zero_grad()
        labels = torch.tensor([label for _, label in validation])
        loss = float(F.cross_entropy(predict(model, validation, device), labels))
        if loss < best_loss:
            best_loss, best_weights = loss, {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(best_weights)
    return model


@torch.no_grad()
def predict(model: PlainClam, slides: Slides, device: str) -> Tensor:
    model.eval()
    return torch.stack([model(load(path, device))[0] for path, _ in slides]).cpu()
