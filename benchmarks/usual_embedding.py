"""What users do today: OpenSlide in a DataLoader on all cores, and timm in 16 bits."""

import copy
import functools
import time
from collections.abc import Sequence

import numpy as np
import openslide  # noqa: F401  If a DataLoader's worker were the first to miss it, the error would lose its name.
import torch
from torchvision.transforms import functional

from benchmarks.tile_peers import TILE, reader
from wisemae_ray.precision import compute_dtype

_open_once = functools.cache(reader)


class SlideTiles(torch.utils.data.Dataset):
    def __init__(self, places: Sequence[tuple[str, int, int]], scaling: Sequence[Sequence[float]] | None) -> None:
        self.places, self.scaling = places, scaling

    def __getitem__(self, index: int) -> torch.Tensor:
        path, x, y = self.places[index]
        pixels = _open_once("OpenSlide", path)(x, y, 0, TILE)
        return (
            functional.normalize(functional.to_tensor(pixels), *self.scaling)
            if self.scaling
            else torch.from_numpy(pixels)
        )


def embed_as_usual(
    model: torch.nn.Module,
    places: Sequence[tuple[str, int, int]],
    device: str,
    workers: int,
    *,
    tuned: bool,
) -> tuple[np.ndarray, float]:
    """Return the features of (slide, x, y) tiles, and the seconds that they took once all was warm.

    As CLAM and TRIDENT are written, workers normalise and the model runs under autocast. `tuned` sends
    bytes to the device instead, and keeps the whole model in 16 bits.
    """
    dtype = torch.float16 if device == "cuda" else compute_dtype(device)
    model = copy.deepcopy(model).to(device, dtype if tuned else None, memory_format=torch.channels_last)
    scaling = [model.pretrained_cfg[name] for name in ("mean", "std")]
    mean, std = (255 * torch.tensor(values, device=device) for values in scaling)
    size = 256 if device == "cuda" else 8
    batches = list(torch.utils.data.BatchSampler(range(len(places)), size, drop_last=False))
    planned = batches[: max(1, workers)]
    loader = torch.utils.data.DataLoader(
        SlideTiles(places, None if tuned else scaling),
        batch_sampler=planned,
        num_workers=workers,
        pin_memory=device == "cuda",
        persistent_workers=workers > 0,
    )

    @torch.inference_mode()
    def run() -> np.ndarray:
        features = []
        for batch in loader:
            pixels = batch.to(device, non_blocking=True)
            if tuned:
                pixels = ((pixels - mean) / std).to(dtype).permute(0, 3, 1, 2)
            with torch.autocast(device, dtype, enabled=not tuned and dtype != torch.float32):
                features.append(model(pixels).float())
        return torch.cat(features).cpu().numpy()

    run()
    planned[:] = batches
    start = time.perf_counter()
    return run(), time.perf_counter() - start
