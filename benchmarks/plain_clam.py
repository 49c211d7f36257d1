"""The peer of benchmarks/mil.py: CLAM-SB from stock layers.

As it is usually trained, it is in float32 and reads a bag at each step. Hand-tuned, it has bfloat16 where the
hardware does, and keeps every bag on the device in that type.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import h5py
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wisemae_ray.precision import compute_dtype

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


def load(path: Path, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    with h5py.File(path) as file:
        return torch.from_numpy(file["features"][()]).to(device, dtype)


def train(
    training: Slides, validation: Slides, dim: int, epochs: int, lr: float, device: str, tuned: bool
) -> PlainClam:
    dtype = compute_dtype(device) if tuned else torch.float32
    read = partial(load, device=device, dtype=dtype)
    bag_of = cache(read) if tuned else read
    autocast = torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16)
    torch.manual_seed(0)
    model = PlainClam(dim).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr, weight_decay=1e-5, fused=True)
    best_loss, best_weights = torch.inf, {}
    for _ in range(epochs):
        model.train()
        for index in torch.randperm(len(training)).tolist():
            path, label = training[index]
            with autocast:
                step_loss = model.loss(bag_of(path), label)
            step_loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        labels = torch.tensor([label for _, label in validation])
        with autocast:
            loss = float(F.cross_entropy(predict(model, validation, bag_of), labels))
        if loss < best_loss:
            best_loss, best_weights = loss, {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(best_weights)
    return model


@torch.no_grad()
def predict(model: PlainClam, slides: Slides, bag_of: Callable[[Path], Tensor]) -> Tensor:
    model.eval()
    return torch.stack([model(bag_of(path))[0] for path, _ in slides]).cpu()
