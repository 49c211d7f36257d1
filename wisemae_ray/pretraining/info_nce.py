"""InfoNCE among the views of a fixed group of tiles, the same however workers and micro-batches divide the group."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from wisemae_ray.console import log
from wisemae_ray.pretraining.distributed import DistributedContext
from wisemae_ray.pretraining.loader import ViewBatch

PROJECTION_WIDTH = 128


def projection_head(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, PROJECTION_WIDTH))


def project(head: nn.Module, features: Tensor) -> Tensor:
    """Map (tiles × 2, width), a tile's two views side by side, to unit vectors, (tiles, 2, 128)."""
    with torch.autocast(features.device.type, enabled=False):
        return nn.functional.normalize(head(features.float()), dim=1).unflatten(0, (-1, 2))


class GroupedInfoNce:
    def __init__(self, group: int, temperature: float, starts: range, context: DistributedContext) -> None:
        """`starts` are the places in every batch at which this worker's micro-batches start."""
        self._group, self._temperature, self._context = group, temperature, context
        self._splits_groups = any(context.all_gather(any(start % group for start in starts)))
        if self._splits_groups:
            log.warning(
                "A group of %d tiles is split among workers or micro-batches, so each step takes an extra pass of the "
                "encoder, which keeps the loss exact. A lower pretrain.contrastive_group may spare it.",
                group,
            )

    def before_step(self, parts: Sequence[ViewBatch], projections_of: Callable[[ViewBatch], Tensor]) -> None:
        if self._splits_groups:
            own = torch.cat([projections_of(part) for part in parts])
            table = own.new_zeros(len(parts[0].tiles), *own.shape[1:])
            table[parts[0].share.start : parts[-1].share.stop] = own
            self._whole_batch = self._context.all_reduce(table)

    def loss(self, projections: Tensor, part: ViewBatch) -> Tensor:
        """Return the sum over the tiles of `part`."""
        size, start, stop = self._group, part.share.start, part.share.stop
        first, last = start - start % size, stop + -stop % size
        if self._splits_groups:
            projections = torch.cat([self._whole_batch[first:start], projections, self._whole_batch[stop:last]])
        whole, rest = projections.tensor_split([len(projections) // size * size])  # A shorter group may end a batch.
        stacks = whole.unflatten(0, (len(whole) // size, size)), rest[None]
        with torch.autocast(projections.device.type, enabled=False):
            losses = torch.cat([self._of_groups(groups) for groups in stacks if groups.numel()])
        # These tiles are also negatives of the rest of their groups. That counts in their gradient, but not their loss.
        total, own = losses.sum(), losses[start - first : stop - first].sum()
        return total - total.detach() + own.detach()

    def _of_groups(self, groups: Tensor) -> Tensor:
        """Map (groups, tiles, 2, 128) to each tile's loss, the mean of its two views'."""
        views = groups.flatten(1, 2)
        itself = views.new_ones(views.shape[1]).diag().bool()
        logits = (views @ views.mT / self._temperature).masked_fill(itself, -math.inf)
        positives = (groups[:, :, 0] * groups[:, :, 1]).sum(dim=2) / self._temperature
        return (logits.logsumexp(dim=2).unflatten(1, (-1, 2)).mean(dim=2) - positives).flatten()
