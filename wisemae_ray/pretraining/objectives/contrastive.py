"""MAE with InfoNCE between two views of a tile. Its negatives are the other views of a fixed group in the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.method import Method
from wisemae_ray.pretraining.objectives.mae import Mae
from wisemae_ray.pretraining.schedule import batch_size

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from wisemae_ray.pretraining.distributed import DistributedContext
    from wisemae_ray.pretraining.loader import ViewBatch


def require_negatives(method: Method) -> None:
    if batch_size(method.settings, method.tiles) < 2:
        raise InputError("The contrastive loss needs two tiles in a batch. Raise pretrain.batch_size, or add slides.")


class Contrastive(Mae):
    own_settings = (*Mae.own_settings, "contrastive_weight", "temperature", "contrastive_group")
    default_temperature = 0.2
    inherited = (*Mae.inherited, "head")
    copies = 2

    def check(self, spare_bytes: float) -> None:
        super().check(spare_bytes)
        require_negatives(self)

    def build(self, generator: Generator) -> None:
        from wisemae_ray.pretraining.info_nce import projection_head
        from wisemae_ray.pretraining.model import initialise

        super().build(generator)
        self.model.head = projection_head(self.shape.encoder.width)
        initialise(self.model.head, generator)
        self.tiles_together = min(self.settings.contrastive_group, batch_size(self.settings, self.tiles))

    def prepare(self, starts: range, context: DistributedContext) -> None:
        from wisemae_ray.pretraining.info_nce import GroupedInfoNce

        self._info_nce = GroupedInfoNce(self.settings.contrastive_group, self.temperature, starts, context)

    def before_step(self, parts: Sequence[ViewBatch], context: DistributedContext) -> None:
        self._info_nce.before_step(parts, lambda part: self._project(self.encode(part)))

    def feature_loss(self, encoded: Tensor, part: ViewBatch) -> Tensor:
        return self.settings.contrastive_weight * self._info_nce.loss(self._project(encoded), part)

    def _project(self, encoded: Tensor) -> Tensor:
        import torch

        from wisemae_ray.pretraining.info_nce import project

        return project(self.model.head, encoded[:, 1:].mean(dim=1, dtype=torch.float32))
