"""Layer norm of rows plus a shared offset, in one pass over GPU memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn


@triton.jit
def _kernel(rows, offset, weight, bias, out, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(rows + at, inside, 0.0).to(tl.float32) + tl.load(offset + columns, inside, 0.0)
    centred = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + at, unit * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


def offset_norm(rows: Tensor, offset: Tensor, norm: nn.LayerNorm) -> Tensor:
    """Return norm(rows + offset) in the type of `rows`, which is contiguous (n, width)."""
    out = torch.empty_like(rows)
    count, width = rows.shape
    padded = triton.next_power_of_2(width)
    _kernel[(count,)](
        rows, offset, norm.weight, norm.bias, out, norm.eps, width, padded, num_warps=max(1, padded // 512)
    )
    return out
