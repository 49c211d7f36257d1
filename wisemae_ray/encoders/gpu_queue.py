"""Keeps a GPU busy: the next batch is gathered and uploaded while the last is computed."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wisemae_ray.cuda_graphs import Recorder

SLOTS = 3  # One batch is being filled, one uploaded and one computed.


@dataclass(frozen=True)
class _Slot:
    host_tiles: Tensor
    tiles: Tensor
    host_features: Tensor
    done: torch.cuda.Event


class GpuQueue:
    """Runs `forward` on batches of one fixed shape.

    With `record`, the kernels are replayed as a CUDA graph. That saves more than their launches:
    between any two of them, the launching thread would wait for the GIL behind the decoding threads.
    """

    def __init__(
        self, forward: Callable[[Tensor], Tensor], shape: tuple[int, ...], device: torch.device, record: bool
    ) -> None:
        self._forward = forward
        self._input = torch.zeros(shape, dtype=torch.uint8, device=device)
        self._uploads = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        with torch.cuda.device(device):  # Triton and graphs use the current GPU, wherever their tensors are.
            self._output = forward(self._input)
            if record:
                self._graph, self._output = Recorder().record(lambda: forward(self._input))
        self._slots = deque(
            _Slot(
                torch.zeros(shape, dtype=torch.uint8, pin_memory=True),
                torch.empty_like(self._input),
                torch.empty(self._output.shape, pin_memory=True),
                torch.cuda.Event(blocking=True),
            )
            for _ in range(SLOTS)
        )
        torch.cuda.synchronize(device)

    def run(self, fill: Callable[[np.ndarray], int]) -> Iterator[np.ndarray]:
        """Yield features batch by batch. `fill` writes the next tiles to a buffer and says how many."""
        running: deque[tuple[_Slot, int]] = deque()
        try:
            while count := fill(self._slots[0].host_tiles.numpy()):
                running.append((self._start(self._slots[0]), count))
                self._slots.rotate(-1)
                if len(running) == SLOTS:
                    yield _finish(*running.popleft())
            while running:
                yield _finish(*running.popleft())
        finally:
            # After a slide that failed half way, the next must not reuse buffers in flight.
            for slot, _ in running:
                slot.done.synchronize()

    def _start(self, slot: _Slot) -> _Slot:
        with torch.cuda.stream(self._uploads):
            slot.tiles.copy_(slot.host_tiles, non_blocking=True)
        computing = torch.cuda.current_stream(self._input.device)
        computing.wait_stream(self._uploads)
        self._input.copy_(slot.tiles)
        if self._graph:
            self._graph.replay()
        else:
            self._output = self._forward(self._input)
        slot.host_features.copy_(self._output, non_blocking=True)
        slot.done.record(computing)
        return slot


def _finish(slot: _Slot, count: int) -> np.ndarray:
    slot.done.synchronize()
    return slot.host_features.numpy()[:count].copy()
