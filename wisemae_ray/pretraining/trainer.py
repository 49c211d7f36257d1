"""One optimiser step on a global batch, however workers and micro-batches divide it."""

import math
import textwrap
import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.console import log
from wisemae_ray.errors import disk_fault, is_machines_fault
from wisemae_ray.precision import autocast, compute_dtype
from wisemae_ray.pretraining.loader import Batch
from wisemae_ray.pretraining.objectives import Contrastive, Objective
from wisemae_ray.pretraining.team import Team

# Larger micro-batches are no faster on a CPU. A constant also keeps the sums' order, and so resuming exact.
_CPU_ACTIVATION_BYTES = 1e9
_GPU_MEMORY_SHARE = 0.8
_OPTIMISER = "optimiser"


class Trainer:
    def __init__(
        self, objective: Objective, settings: PretrainSettings, batch_size: int, team: Team, device: torch.device
    ) -> None:
        self.objective = objective.to(device)
        self.device = device
        self._team = team
        self._dtype = compute_dtype(device) if settings.precision == "auto" else torch.float32
        self.micro_batch = self._divide(team.share(batch_size), batch_size, settings.micro_batch or self._most_tiles())
        if settings.fused and _suits_fusing(device, self._dtype):
            self._fuse()
        self._parallel = _data_parallel(objective) if team.distributed else None
        # DDP lays its buckets out anew after its first pass, which changes the order of a sum over three workers
        # or more. A rehearsal gives a resumed run's first step the layout that it has in an unbroken one.
        self._rehearse = team.size > 2
        decayed, others = ([p for p in objective.parameters() if (p.ndim > 1) == many] for many in (True, False))
        groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": others, "weight_decay": 0.0}]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Return the whole batch's mean loss and reconstruction error, (2,), without waiting for the device."""
        if self._rehearse:
            self._rehearse = False
            self.accumulate(batch)
        losses = self.accumulate(batch)
        for group in self._optimiser.param_groups:
            group["lr"] = lr
        self._optimiser.step()
        self.objective.finish(self._team)
        return self._team.add_up(losses)

    def accumulate(self, batch: Batch) -> Tensor:
        """Set the gradients to the whole batch's, and return this worker's part of the mean losses."""
        parts = [batch.part(start, start + self.micro_batch) for start in range(0, len(batch.places), self.micro_batch)]
        self._optimiser.zero_grad(set_to_none=False)
        with torch.no_grad(), self.autocast():
            self.objective.begin(parts, self._team)
        total = torch.zeros(2, device=self.device)
        for part in parts:
            with self._parallel.no_sync() if self._parallel and part is not parts[-1] else nullcontext():
                with self.autocast():
                    losses = (self._parallel or self.objective)(part) / len(batch.tiles)
                # DDP takes the mean over workers, and we want the sum.
                (losses[0] * self._team.size).backward()
            total += losses.detach()
        return total

    def autocast(self) -> AbstractContextManager[object]:
        return autocast(self.device, self._dtype)

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that the next step depends on."""
        state = dict(self.objective.state_dict())
        for name, parameter in self.objective.named_parameters():
            state |= {f"{_OPTIMISER}.{name}.{kind}": value for kind, value in self._optimiser.state[parameter].items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.objective.load_state_dict({name: state[name] for name in self.objective.state_dict()})
        for name, parameter in self.objective.named_parameters():
            self._optimiser.state[parameter] = {
                kind: state[f"{_OPTIMISER}.{name}.{kind}"].to(self.device, copy=True)
                for kind in ("step", "exp_avg", "exp_avg_sq")
            }

    def _fuse(self) -> None:
        try:
            from wisemae_ray.pretraining.fused.fusing import fuse

            fuse(self.objective.autoencoder, self.micro_batch, self._dtype)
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
        shape = self.objective.autoencoder.shape
        room = _CPU_ACTIVATION_BYTES
        if self.device.type == "cuda":
            cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            room = _GPU_MEMORY_SHARE * (torch.cuda.mem_get_info(self.device)[0] + cached) - shape.state_bytes
        return max(1, int(room / shape.bytes_per_tile(self._dtype.itemsize)))

    def _divide(self, share: range, batch_size: int, most: int) -> int:
        """Return the size of the fewest, most even micro-batches. They hold whole contrastive groups if they can."""
        group = min(self.objective.group, batch_size) if isinstance(self.objective, Contrastive) else 1
        unit = group if most >= group else 1
        units = math.ceil(len(share) / unit)
        size = min(len(share), unit * math.ceil(units / math.ceil(units / (most // unit))))
        if isinstance(self.objective, Contrastive):
            splits = torch.tensor(sum(start % group for start in share[::size]), device=self.device)
            self.objective.splits_groups = bool(self._team.add_up(splits))
        return size


def _suits_fusing(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def _data_parallel(module: nn.Module) -> DistributedDataParallel:
    with warnings.catch_warnings():
        # Its successor is missing from torch 2.11, and would still send GCMAE's bank at the start.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        return DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)
