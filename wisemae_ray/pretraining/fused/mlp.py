# mypy: disable-error-code="no-untyped-def"
"""The MLP, with GELU and its derivative computed inside the matrix products that make and use them."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from wisemae_ray.pretraining.transformer import Mlp

FORWARD = dict(M=128, N=128, K=64, num_warps=4, num_stages=3, SPLIT=2, maxnreg=None)
BACKWARD = dict(M=128, N=128, K=64, num_warps=4, num_stages=3, SPLIT=1, maxnreg=None, EARLY=False)


@triton.jit
def _tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _gelu(x):
    """Return GELU and its slope. The normal CDF is the tanh of a quintic, to 3e-5: far below bfloat16's rounding."""
    square = tl.minimum(x * x, 50.0)
    tanh = _tanh(x * (0.797507884 + square * (0.037005646 - square * 0.000351516789)))
    cdf = 0.5 + 0.5 * tanh
    return x * cdf, cdf + x * (1 - tanh * tanh) * (0.398753942 + square * (0.055508469 - square * 0.000878791973))


@triton.jit
def _epilogue(acc, extra, out, slopes, m, n, WIDE: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BACK: tl.constexpr, SPLIT: tl.constexpr):
    if SPLIT > 1:
        left, right = acc.reshape(M, 2, N // 2).permute(0, 2, 1).split()
        _epilogue(left, extra, out, slopes, m, n, WIDE, M, N // 2, BACK, SPLIT // 2)
        _epilogue(right, extra, out, slopes, m, n + N // 2, WIDE, M, N // 2, BACK, SPLIT // 2)
    elif BACK:
        acc *= slopes.load([m, n]).to(tl.float32)
        out.store([m, n], acc.to(out.dtype))
        tl.store(extra + m // M * WIDE + n + tl.arange(0, N), tl.sum(acc, 0))
    else:
        gelu, slope = _gelu(acc)
        out.store([m, n], gelu.to(out.dtype))
        slopes.store([m, n], slope.to(out.dtype))


@triton.jit
def _tma(a, b, extra, out, slopes, WIDTH: tl.constexpr, WIDE: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BACK: tl.constexpr, SPLIT: tl.constexpr, EARLY: tl.constexpr = False):
    m = tl.program_id(0) // (WIDE // N) * M
    n = tl.program_id(0) % (WIDE // N) * N
    acc = tl.zeros((M, N), tl.float32)
    if not BACK:
        acc += tl.load(extra + n + tl.arange(0, N))[None, :]
    if EARLY:
        slope = slopes.load([m, n])
    for k in range(0, WIDTH, K):
        if BACK:
            acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
        else:
            acc = tl.dot(a.load([m, k]), b.load([n, k]).T, acc)
    if EARLY:
        acc *= slope.to(tl.float32)
        out.store([m, n], acc.to(out.dtype))
        tl.store(extra + m // M * WIDE + n + tl.arange(0, N), tl.sum(acc, 0))
    else:
        _epilogue(acc, extra, out, slopes, m, n, WIDE, M, N, BACK, SPLIT)


def run(a, b, bias, slopes):
    back = slopes is not None
    c = dict(BACKWARD if back else FORWARD)
    count, width = a.shape
    wide = 4 * width
    out = a.new_empty(count, wide)
    extra = a.new_empty(triton.cdiv(count, c["M"]), wide, dtype=torch.float32) if back else bias
    slopes = slopes if back else torch.empty_like(out)
    blocks = triton.cdiv(count, c["M"]) * (wide // c["N"])
    D = TensorDescriptor.from_tensor
    e = [c["M"], c["N"] // c["SPLIT"]]
    _tma[(blocks,)](D(a, [c["M"], c["K"]]), D(b, [c["K"], c["N"]] if back else [c["N"], c["K"]]), extra, D(out, e), D(slopes, e), width, wide, BACK=back, **c)
    return out, extra.sum(0) if back else slopes


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, widening: Tensor, bias: Tensor, narrowing: Tensor) -> Tensor:
        widening, narrowing = widening.to(rows.dtype), narrowing.to(rows.dtype)
        hidden, slopes = run(rows, widening, bias, None)
        ctx.save_for_backward(rows, widening, narrowing, hidden, slopes)
        return F.linear(hidden, narrowing)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        rows, widening, narrowing, hidden, slopes = ctx.saved_tensors
        d_branch = gradients[0].contiguous()
        d_narrowing = d_branch.T @ hidden
        d_hidden, d_bias = run(d_branch, narrowing, None, slopes)
        return d_hidden @ widening, d_hidden.T @ rows, d_bias, d_narrowing


def mlp_branch(normed: Tensor, layer: Mlp) -> Tensor:
    """Return the layer's output without its last bias."""
    parameters = layer.fc1.weight, layer.fc1.bias, layer.fc2.weight
    # Before Hopper, Triton has to emulate the tensor descriptors, with no pipelining.
    if torch.cuda.get_device_properties(normed.device).major >= 9:
        return _Mlp.apply(normed.flatten(0, 1), *parameters).view_as(normed)
    widening, bias, narrowing = (parameter.to(normed.dtype) for parameter in parameters)
    return F.linear(F.gelu(F.linear(normed, widening, bias)), narrowing)
