"""Weights and checkpoints: safetensors files that hold their own checksum, so that a copy can be checked too."""

import zlib
from collections.abc import Mapping

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from upath import UPath

from wisemae_ray.workspace.files import CHECKSUM, MISMATCH, atomic_file, local_copy


def write_tensors(path: UPath, tensors: Mapping[str, Tensor]) -> None:
    on_host = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    with atomic_file(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        safetensors.torch.save_file(on_host, partial, {CHECKSUM: _checksum(on_host)})
        partial.chmod(mode)  # safetensors makes its files private, which would lock a shared workspace's users out.


def read_tensors(path: UPath) -> dict[str, Tensor]:
    """Raise ValueError with the cause if the file is damaged. Other tools' files have no checksum to check."""
    try:
        with local_copy(path) as local, safetensors.safe_open(local, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            stated = (file.metadata() or {}).get(CHECKSUM)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    if stated is not None and stated != _checksum(tensors):
        raise ValueError(MISMATCH)
    return tensors


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {value.dtype} {list(value.shape)}".encode(), checksum)
        if value.numel():
            checksum = zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)
