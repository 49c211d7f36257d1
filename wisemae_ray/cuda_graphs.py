"""Records CUDA graphs, safe from those that this process has recorded before."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """Its graphs share their memory: replay them in the order of recording, and drop them together."""

    def __init__(self) -> None:
        gc.collect()  # An old graph that is collected during a recording spoils it.
        self._pool = torch.cuda.graph_pool_handle()
        # Graphs of one stream share cuBLAS's workspace, and dropping any of them frees it (pytorch/pytorch#193402).
        self._stream = torch.cuda.Stream()

    def record(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Return the graph, and the tensors that it will write. `work` must have run before, to load its kernels."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on calling CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            return graph, work()
