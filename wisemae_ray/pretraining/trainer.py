"""One optimiser step on a global batch, however workers and micro-batches divide it."""

import math
import textwrap
import warnings
from contextlib import nullcontext

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from wisemae_ray.console import log
from wisemae_ray.errors import disk_fault, is_machines_fault
from wisemae_ray.precision import autocast, compute_dtype
from wisemae_ray.pretraining.distributed import DistributedContext
from wisemae_ray.pretraining.loader import ViewBatch
from wisemae_ray.pretraining.method import Method
from wisemae_ray.pretraining.optimiser import Optimiser

# On a CPU these do not follow the free memory, which keeps the sums' order, and so resuming exact.
_CPU_ACTIVATION_BYTES = 1e9
_CPU_ACTIVATION_BYTES_WITHOUT_BFLOAT16 = 2.5e9  # MKL's products gain 5% from the longer matrices.
_GPU_MEMORY_SHARE = 0.8
_MOST_VALIDATED_AT_ONCE = 128  # A GPU's memory is mostly held for the training steps.


class Trainer:
    def __init__(self, method: Method, share: range, context: DistributedContext, device: torch.device) -> None:
        settings = method.settings
        self.method = method
        self._trained = {name: p for name, p in method.model.to(device).named_parameters() if p.requires_grad}
        self._device = device
        self._context = context
        self._dtype = compute_dtype(device) if settings.precision == "auto" else torch.float32
        self.micro_batch = _even_size(len(share), settings.micro_batch or self._most_tiles(), method.tiles_together)
        method.prepare(share[:: self.micro_batch], context)
        if settings.fused and _suits_fusing(device, self._dtype):
            self._fuse()
        elif device.type == "cuda" and settings.precision == "auto" and self._dtype == torch.float32:
            log.warning("This GPU has no bfloat16, so pretraining uses float32 and plain layers, which is much slower.")
        self._parallel = _data_parallel(method) if context.distributed else None
        # DDP lays its buckets out anew after its first pass, which changes the order of a sum over three workers
        # or more. A dry run gives a resumed run's first step the layout that it has in an unbroken one.
        self._needs_dry_run = context.world_size > 2
        self._optimiser = Optimiser(self._trained, method.rate_shares(), settings, self._dtype)

    def step(self, batch: ViewBatch, lr: float) -> Tensor:
        """Return the whole batch's mean loss and logged terms, without waiting for the device."""
        if self._needs_dry_run:
            self._needs_dry_run = False
            self.accumulate(batch)
        losses = self.accumulate(batch)
        self._optimiser.step(lr)
        with torch.no_grad():
            self.method.after_step(batch, self._context)
        return self._context.all_reduce(losses)

    def accumulate(self, batch: ViewBatch) -> Tensor:
        """Set the gradients to the whole batch's, and return this worker's part of the mean losses."""
        parts = batch.split(self.micro_batch)
        self._optimiser.zero_grad()
        with torch.no_grad(), autocast(self._device, self._dtype):
            self.method.before_step(parts, self._context)
        total = torch.zeros(1 + len(self.method.logged_terms), device=self._device)
        for part in parts:
            with self._parallel.no_sync() if self._parallel and part is not parts[-1] else nullcontext():
                with autocast(self._device, self._dtype):
                    losses = (self._parallel or self.method.loss)(part) / len(batch.tiles)
                # DDP takes the mean over workers, and we want the sum.
                (losses[0] * self._context.world_size).backward()
            total += losses.detach()
        return total

    def validate(self, pixels: Tensor, random: np.random.Generator) -> tuple[float | None, np.ndarray | None]:
        with torch.no_grad(), autocast(self._device, self._dtype):
            return self.method.validate(pixels, random, min(self.micro_batch, _MOST_VALIDATED_AT_ONCE))

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that the next step depends on."""
        state = dict(self.method.model.state_dict())
        for name, parameter in self._trained.items():
            state |= {f"optimiser.{name}.{kind}": value for kind, value in self._optimiser.state[parameter].items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.method.model.load_state_dict({name: state[name] for name in self.method.model.state_dict()})
        for key, value in state.items():
            if key.startswith("optimiser."):
                name, _, kind = key.removeprefix("optimiser.").rpartition(".")
                self._optimiser.state[self._trained[name]][kind] = value.to(self._device, copy=True)

    def _fuse(self) -> None:
        try:
            self.method.fuse(self.micro_batch, self._dtype)
        except Exception as error:  # Triton's build, compiler and launcher each have errors of their own.
            if is_machines_fault(error) and not disk_fault(error):  # That disk is the one of Triton's cache.
                raise
            log.warning(
                "The fused kernels cannot be used here (%s), so pretraining goes on with plain layers, which are much "
                "slower. The kernels need Triton, a C compiler and Python's headers on the GPU machines, and a "
                "home folder or TRITON_CACHE_DIR that they can write to.",
                f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}",
            )

    def _most_tiles(self) -> int:
        cost, room = self.method.cost(self._dtype.itemsize), _CPU_ACTIVATION_BYTES
        if self._device.type == "cuda":
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            room = _GPU_MEMORY_SHARE * (torch.cuda.mem_get_info(self._device)[0] + cached) - cost.state_bytes
        elif compute_dtype(self._device) == torch.float32:
            room = min(_CPU_ACTIVATION_BYTES_WITHOUT_BFLOAT16, max(room, psutil.virtual_memory().total / 8))
        return max(1, int(room / cost.bytes_per_tile))


def _even_size(tiles: int, most: int, together: int) -> int:
    """Return the size of the fewest, most even micro-batches: a multiple of `together`, if `most` allows."""
    unit = together if most >= together else 1
    units = math.ceil(tiles / unit)
    return min(tiles, unit * math.ceil(units / math.ceil(units / (most // unit))))


def _suits_fusing(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def _data_parallel(method: Method) -> DistributedDataParallel:
    module = nn.ModuleList([method.model])
    module.forward = method.loss  # DDP must see the forward pass, to expect its gradients.
    with warnings.catch_warnings():
        # Its successor is missing from torch 2.11, and would still send large buffers at the start.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        return DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)
