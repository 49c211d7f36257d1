"""The workers of one pretraining, whether torch.distributed joins several or there is just one."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    distributed: bool

    @classmethod
    def current(cls) -> Self:
        """Ray Train gives a lone worker a group too. It has nobody to exchange with, and is spared DDP."""
        size = dist.get_world_size() if dist.is_initialized() else 1
        return cls(dist.get_rank(), size, True) if size > 1 else cls(0, 1, False)

    def share(self, count: int) -> range:
        """Return this worker's part of `count` places. Parts differ by at most one."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def add_up(self, values: Tensor) -> Tensor:
        """Sum over the workers, in place. On a GPU the host does not wait for it."""
        if self.distributed:
            dist.all_reduce(values)
        return values

    def collect(self, messages: list[str]) -> list[str]:
        """Return the distinct messages of all workers."""
        of_each = [messages] * self.size
        if self.distributed:
            dist.all_gather_object(of_each, messages)
        return list(dict.fromkeys(message for own in of_each for message in own))

    def agrees_on(self, number: int, device: torch.device) -> bool:
        numbers = torch.zeros(self.size, dtype=torch.int64, device=device)
        numbers[self.rank] = number
        return bool((self.add_up(numbers) == number).all())
