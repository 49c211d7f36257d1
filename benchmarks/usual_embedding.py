"""What users do today: OpenSlide in a DataLoader on all cores, and timm in 16 bits."""

import functools
import time
from collections.abc import Sequence

import numpy as np
import timm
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
    folder: str,
    places: Sequence[tuple[str, int, int]],
    device: str,
    workers: int,
    *,
    tuned: bool,
    compiled: bool = False,
) -> tuple[np.ndarray, float]:
    """Return the features of (slide, x, y) tiles, and the seconds that they took once all was warm.

    As CLAM and TRIDENT are written, workers normalise and the model runs under autocast. `tuned` sends
    bytes to the device instead, and keeps the whole model in 16 bits.
    """
    dtype = torch.float16 if device == "cuda" else compute_dtype(device)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    model.to(device, dtype if tuned else None, memory_format=torch.channels_last)
    if compiled:
        for block in model.blocks:  # Far quicker to compile than the whole model, and nearly as fast.
            block.compile(dynamic=False)
    scaling = [model.pretrained_cfg[name] for name in ("mean", "std")]
    mean, std = (255 * torch.tensor(values, device=device) for values in scaling)
    size = 256 if device == "cuda" else 8
    # All batches are whole, so that nothing is compiled twice.
    batches = [
        np.arange(start, start + size).clip(max=len(places) - 1).tolist() for start in range(0, len(places), size)
    ]
    planned = batches[:workers]
    loader = torch.utils.data.DataLoader(
        SlideTiles(places, None if tuned else scaling),
        batch_sampler=planned,
        num_workers=workers,
        pin_memory=device == "cuda",
        persistent_workers=True,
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
    return run()[: len(places)], time.perf_counter() - start
