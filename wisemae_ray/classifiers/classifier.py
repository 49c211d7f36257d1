"""A model together with the scaling of its input: what is trained, saved and asked for predictions."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wisemae_ray.classifiers.model import Bag, model_class
from wisemae_ray.classifiers.scaling import Scaler
from wisemae_ray.config.mil import levels_of
from wisemae_ray.workspace.features import Features


class BagClassifier(nn.Module):
    output_scale: Tensor

    def __init__(self, name: str, dim: int, outputs: int) -> None:
        super().__init__()
        self.model = model_class(name)(dim, outputs)
        self.register_buffer("output_scale", torch.ones(()))
        self.scalers = [Scaler(dim) for _ in range(levels_of(name))]
        for level, scaler in enumerate(self.scalers):
            self.add_module(f"scaler{level}", scaler)

    @property
    def device(self) -> torch.device:
        return self.scalers[0].scale.device

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Load saved weights, which have any number of site axes. Release 0.1.0 saved none, and nothing calibrated."""
        for level, scaler in enumerate(self.scalers):
            axes = saved.get(f"scaler{level}.site_axes", scaler.site_axes)
            scaler.site_axes = scaler.scale.new_zeros(len(axes), len(scaler.scale))
            saved = {**saved, f"scaler{level}.site_axes": axes}
        self.load_state_dict({"output_scale": self.output_scale, **dict(self.model.named_buffers("model")), **saved})

    def prepare(self, levels: Sequence[Features], dtype: torch.dtype = torch.float32, level: int = 0) -> Bag:
        """Standardise a slide's features, given finest level first, and link the levels."""
        features = self.scalers[level](torch.as_tensor(levels[level].values, device=self.device), dtype)
        if level + 1 == len(self.scalers):
            return Bag(features)
        parents = torch.from_numpy(find_parents(levels[level], levels[level + 1])).to(self.device)
        return Bag(features, self.prepare(levels, dtype, level + 1), parents)

    @torch.no_grad()
    def predict(self, bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and each tile's attention. Always in float32, so machines agree."""
        logits, attention = self.eval().model(bag)
        return (logits * self.output_scale).cpu().double().numpy(), attention.cpu().numpy()


def find_parents(fine: Features, coarse: Features) -> np.ndarray:
    """Return the row of the coarse tile over each fine tile's centre, or one past the last row if there is none."""
    orphan = len(coarse.values)
    if fine.coords is None or coarse.coords is None or not fine.size_px or not coarse.size_px or not orphan:
        return np.full(len(fine.values), orphan)
    as_one_number = np.array([1, 2**32])
    cells = (coarse.coords + coarse.size_px // 2) // coarse.size_px @ as_one_number
    wanted = (fine.coords + fine.size_px // 2) // coarse.size_px @ as_one_number
    order = np.argsort(cells)
    rows = order[np.searchsorted(cells, wanted, sorter=order).clip(max=orphan - 1)]
    return np.where(cells[rows] == wanted, rows, orphan)
