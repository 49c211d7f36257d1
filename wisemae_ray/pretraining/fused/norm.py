# mypy: disable-error-code="no-untyped-def"
"""A residual addition, its branch's bias and the layer norm that follows: one pass over memory in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn


@triton.jit
def _forward(
    stream, branch, branch_bias, weight, bias, summed, normed, statistics, eps,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = row * WIDTH + columns
    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if branch is not None:
        x += tl.load(branch + at, inside, 0.0).to(tl.float32) + tl.load(branch_bias + columns, inside, 0.0)
        tl.store(summed + at, x, inside)
    mean = tl.sum(x) / WIDTH
    centred = tl.where(inside, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(statistics + 2 * row, mean)
    tl.store(statistics + 2 * row + 1, scale)
    tl.store(normed + at, centred * scale * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


@triton.jit
def _backward(
    d_summed, d_normed, summed, statistics, weight, d_stream, partial_sums, count,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each program strides over the rows, and keeps its part of the three sums over all rows in registers."""
    columns = tl.arange(0, PADDED)[None, :]
    in_row = columns < WIDTH
    gain = tl.load(weight + columns, in_row, 0.0)
    d_weight = tl.zeros((ROWS, PADDED), tl.float32)
    d_bias = tl.zeros((ROWS, PADDED), tl.float32)
    d_branch_bias = tl.zeros((ROWS, PADDED), tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=3):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = in_row & (rows < count)
        at = rows.to(tl.int64) * WIDTH + columns
        mean = tl.load(statistics + 2 * rows, rows < count, 0.0)
        scale = tl.load(statistics + 2 * rows + 1, rows < count, 0.0)
        unit = (tl.load(summed + at, inside, 0.0).to(tl.float32) - mean) * scale
        dy = tl.load(d_normed + at, inside, 0.0).to(tl.float32)
        d_unit = dy * gain
        along = tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH
        dx = (d_unit - unit * along - tl.sum(d_unit, 1, keep_dims=True) / WIDTH) * scale
        if d_summed is not None:
            dx += tl.load(d_summed + at, inside, 0.0).to(tl.float32)
        tl.store(d_stream + at, dx, inside)
        d_weight += dy * unit
        d_bias += dy
        d_branch_bias += dx
    sums = partial_sums + tl.program_id(0) * 3 * WIDTH + columns
    tl.store(sums, tl.sum(d_weight, 0, keep_dims=True), in_row)
    tl.store(sums + WIDTH, tl.sum(d_bias, 0, keep_dims=True), in_row)
    tl.store(sums + 2 * WIDTH, tl.sum(d_branch_bias, 0, keep_dims=True), in_row)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        branch: Tensor | None,
        branch_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        width = stream.shape[-1]
        count, padded = stream.numel() // width, triton.next_power_of_2(width)
        summed = stream.detach() if branch is None else torch.empty_like(stream)
        normed = torch.empty_like(stream)
        statistics = stream.new_empty(count, 2, dtype=torch.float32)
        _forward[(count,)](
            stream, branch, branch_bias, weight, bias, summed, normed, statistics, eps,
            width, padded, num_warps=max(1, padded // 1024),
        )  # fmt: skip
        ctx.save_for_backward(summed, statistics, weight)
        ctx.set_materialize_grads(False)
        ctx.has_branch = branch is not None
        return summed, normed

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        d_summed, d_normed = (None if gradient is None else gradient.contiguous() for gradient in gradients)
        summed, statistics, weight = ctx.saved_tensors
        width, padded = len(weight), triton.next_power_of_2(len(weight))
        rows = min(4, 4096 // padded)
        d_stream = torch.empty_like(summed)
        multiprocessors = torch.cuda.get_device_properties(summed.device).multi_processor_count
        programs = min(2 * multiprocessors, triton.cdiv(len(statistics), rows))
        partial_sums = weight.new_empty(programs, 3, width)
        _backward[(programs,)](
            d_summed, d_normed, summed, statistics, weight, d_stream, partial_sums, len(statistics),
            width, padded, rows,
        )  # fmt: skip
        d_weight, d_bias, d_branch_bias = partial_sums.sum(dim=0)
        of_branch = (d_stream, d_branch_bias) if ctx.has_branch else (None, None)
        return d_stream, *of_branch, d_weight, d_bias, None


def add_norm(
    stream: Tensor, norm: nn.LayerNorm, branch: Tensor | None = None, branch_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return stream + branch + branch_bias, and its norm."""
    return _AddNorm.apply(stream.contiguous(), branch, branch_bias, norm.weight, norm.bias, norm.eps)
