from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")

LARGE_VALUES = 2**24


def recomputed_if_large(layer: Callable[..., T], tiles: Tensor, *others: Any) -> T:
    """Call a layer. On a large bag, redo it in the backward pass rather than keep its activations."""
    if not torch.is_grad_enabled() or tiles.numel() < LARGE_VALUES:
        return layer(tiles, *others)
    result: T = checkpoint(layer, tiles, *others, use_reentrant=False)
    return result
