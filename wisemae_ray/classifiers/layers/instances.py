import torch
from torch import Tensor, nn
from torch.nn import functional as F

TOP_TILES = 8


class InstanceLoss(nn.Module):
    """CLAM's smooth-SVM loss on the most and the least attended tiles (Lu et al. 2021)."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(dim, 2) for _ in range(classes))

    def forward(self, tiles: Tensor, attention: Tensor, label: int, subtyping: bool) -> Tensor:
        """`tiles` is (tiles, dim). `attention` is (1, tiles), or (classes, tiles) with a branch a class."""
        # A small bag must not label a tile both ways.
        count = min(TOP_TILES, len(tiles) // 2)
        if count == 0:
            return attention.new_zeros(())
        branch = label % len(attention)
        most = attention.topk(count).indices
        least = attention[branch].topk(count, largest=False).indices
        chosen = tiles[torch.cat([most, least[None]])]

        loss = (_smooth_svm(self.heads[label](chosen[branch]), 1) + _smooth_svm(self.heads[label](chosen[-1]), 0)) / 2
        if not subtyping:
            return loss
        for other, head in enumerate(self.heads):
            if other != label:
                loss = loss + _smooth_svm(head(chosen[other % len(attention)]), 0)
        return loss / len(self.heads)


def _smooth_svm(logits: Tensor, target: int) -> Tensor:
    """Cross-entropy of (tiles, 2) logits, after adding 1 to the wrong one."""
    return F.softplus(1 + (logits[:, 1 - target] - logits[:, target]).float()).mean()
