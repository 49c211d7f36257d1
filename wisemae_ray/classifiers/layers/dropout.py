import math

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Dropout that on a CPU spends one random byte on a value, with `p` rounded to 1/256.

    PyTorch spends eight there, which takes longer than the layer before it.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p == 0 or not values.is_cpu:
            return super().forward(values)
        kept_of_256 = round((1 - self.p) * 256)
        words = torch.empty(math.ceil(values.numel() / 8), dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.uint8)[: values.numel()].view(values.shape).lt_(kept_of_256)
        return values * kept.to(values.dtype).mul_(256 / kept_of_256)
