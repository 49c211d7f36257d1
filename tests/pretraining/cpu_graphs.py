"""CUDA graphs acted out on the CPU: a replay repeats the recorded operations on the recorded memory, and no Python."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a recording cannot wait for a value"
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            # Other tensors on the same memory, since autograd takes a gradient over if nobody else holds it.
            self.operations.append(
                (operation, *tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}, result)))
            )
        return result

    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operation, args, kwargs, result in self.operations:
            for fixed, fresh in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if fixed is not None:
                    fixed.copy_(fresh)


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    with graph:
        yield
    # A real recording computes nothing.
    for *_, result in graph.operations:
        for tensor in tree_leaves(result):
            if tensor is not None and tensor.is_floating_point():
                tensor.fill_(torch.nan)


def add_norm(stream, norm, branch=None, branch_bias=None):
    summed = stream if branch is None else (stream + branch + branch_bias).to(stream.dtype)
    return summed, norm(summed.float()).to(stream.dtype)


def attention_branch(normed, layer, skipped):
    qkv = F.linear(normed, layer.qkv.weight.to(normed), layer.qkv.bias.to(normed))
    return F.linear(layer.mix(qkv, skipped).to(normed), layer.proj.weight.to(normed))


def mlp_branch(normed, layer):
    hidden = F.gelu(F.linear(normed, layer.fc1.weight.to(normed), layer.fc1.bias.to(normed)))
    return F.linear(hidden, layer.fc2.weight.to(normed))


def fuse_on_cpu(monkeypatch):
    """Let a CPU take the fused path, with PyTorch's operations for the kernels, which the interpreter tests."""
    from wisemae_ray.pretraining import model, trainer
    from wisemae_ray.pretraining.fused import blocks, fusing

    monkeypatch.setattr(trainer, "_suits_fusing", lambda device, dtype: True)
    monkeypatch.setattr(fusing, "squared_error", model.squared_error)
    for layer in (add_norm, attention_branch, mlp_branch):
        monkeypatch.setattr(blocks, layer.__name__, layer)
    for name, value in {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": object, "Stream": object}.items():
        monkeypatch.setattr(torch.cuda, name, value)
