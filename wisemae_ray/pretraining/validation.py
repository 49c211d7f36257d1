"""The reconstruction error on a fixed sample of tiles under fixed masks, and a picture of some."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from wisemae_ray.pretraining.architecture import PATCH_PX, Architecture
from wisemae_ray.pretraining.loader import decode
from wisemae_ray.pretraining.model import MaskedAutoencoder, pick_patches
from wisemae_ray.pretraining.randomness import Purpose, draws, shuffles
from wisemae_ray.pretraining.shard_reader import ShardReader
from wisemae_ray.pretraining.trainer import Trainer

_PICTURED = 8
_MOST_TILES = 1024
_READS = 8
_GREY = 128


def validation_interval(steps: int) -> int:
    return min(max(steps // 20, 50), 5000)


class Validation:
    def __init__(self, reader: ShardReader, shape: Architecture, tiles_trained: int, seed: int) -> None:
        """Sample so few tiles that all validations together cost about a hundredth of the training."""
        count = min(reader.tiles, _MOST_TILES, max(_PICTURED, tiles_trained // 600))
        random = draws(seed, Purpose.VALIDATION)
        groups, rows = reader.locate(random.choice(reader.tiles, count, replace=False))

        def load(group: int, row: int) -> np.ndarray:
            return decode(reader.read(group)[row], shape.tile_px, reader.path_of(group))

        with ThreadPoolExecutor(_READS) as pool:
            self._pixels = torch.from_numpy(np.stack(list(pool.map(load, groups, rows))))
        self._shuffles = torch.from_numpy(shuffles(random, count, 1, shape.patches, slice(None))[:, 0])

    @torch.no_grad()
    def run(self, trainer: Trainer) -> tuple[float, np.ndarray]:
        """Return the mean error, and an RGB picture whose rows are tiles, their visible parts and reconstructions."""
        model, error, predicted = trainer.objective.autoencoder, 0.0, []
        # A GPU's memory is mostly held for the training steps.
        size = min(trainer.micro_batch, 128)
        for start in range(0, len(self._pixels), size):
            with trainer.autocast():
                result = model(
                    *(values[start : start + size].to(trainer.device) for values in (self._pixels, self._shuffles))
                )
            error += result.error.item()
            predicted.append(result.predicted[: max(0, _PICTURED - start)].float().cpu())
        picture = _picture(model, self._pixels[:_PICTURED], self._shuffles[:_PICTURED], torch.cat(predicted))
        return error / len(self._pixels), picture


def _picture(model: MaskedAutoencoder, pixels: Tensor, shuffle: Tensor, predicted: Tensor) -> np.ndarray:
    scale, shift = model.pixel_scale.cpu(), model.pixel_shift.cpu()
    masked = shuffle[:, model.shape.visible :]
    if model.norm_pix:
        # Such a model predicts only the pattern. Mean and spread are borrowed from the hidden patch.
        spread, mean = torch.std_mean(pick_patches(pixels, masked) * scale + shift, dim=2, keepdim=True)
        predicted = predicted * spread + mean
    painted = ((predicted - shift) / scale).round().clamp(0, 255).byte()
    rows = [pixels, _paste(pixels, masked, torch.full_like(painted, _GREY)), _paste(pixels, masked, painted)]
    return torch.cat([torch.cat(list(row), dim=1) for row in rows]).numpy()


def _paste(pixels: Tensor, places: Tensor, patches: Tensor) -> Tensor:
    pasted, side = pixels.clone(), pixels.shape[1] // PATCH_PX
    grid = pasted.view(len(pixels), side, PATCH_PX, side, -1)
    grid[torch.arange(len(pixels))[:, None], places // side, :, places % side] = patches.unflatten(2, (PATCH_PX, -1))
    return pasted
