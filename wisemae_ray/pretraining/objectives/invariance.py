"""Two small views of a tile, from different places and in different colours, must give alike features.

What they share is the tissue's pattern, and not its stain. The loss is InfoNCE, and there is no decoder, so any ViT can
be trained: a new one, or that of `pretrain.init`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from wisemae_ray.encoders.identity import identify
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.architecture import PATCH_PX, Stack
from wisemae_ray.pretraining.method import Method, TrainingCost, ViewGroup
from wisemae_ray.pretraining.objectives.contrastive import require_negatives
from wisemae_ray.pretraining.schedule import batch_size

if TYPE_CHECKING:
    from torch import Generator, Tensor, dtype
    from upath import UPath

    from wisemae_ray.encoders.tile_look import TileLook
    from wisemae_ray.pretraining.distributed import DistributedContext
    from wisemae_ray.pretraining.loader import ViewBatch

_ZOOM = 1.3  # A view is enlarged or shrunk by no more, since the size of a nucleus is a finding.
_SMALL_TILE_PX = 128  # Up to this size, a new encoder's patches are half as wide.
_MOST_WEIGHTS_TRAINED_WHOLE = 400_000_000  # Between ViT-L and ViT-H.
_LORA_RANK = 16


class _Sizes(NamedTuple):
    stack: Stack  # With the tokens of one view.
    patch_px: int
    view_px: int
    view_share: float  # Of the side of the encoder's input.


class Invariance(Method):
    own_settings = ("temperature", "contrastive_group", "view_size", "adapt_lr", "layer_decay", "lora_rank")
    default_temperature = 0.2
    adopts_start = True

    @cached_property
    def sizes(self) -> _Sizes:
        stack, input_px = Stack.of_encoder(self.settings, tokens=1), self.tile_px
        patch_px = PATCH_PX // 2 if self.tile_px <= _SMALL_TILE_PX else PATCH_PX
        if init := self.settings.init:
            from wisemae_ray.pretraining.whole_vit import measure_vit

            stack, patch_px, input_px = measure_vit(init, identify(init, seed=0).digest)
        across = max(1, min(input_px, self.tile_px) // patch_px)
        side = min(across, max(2, round(self.settings.view_size * across)))
        return _Sizes(replace(stack, tokens=stack.tokens + side**2), patch_px, side * patch_px, side / across)

    @property
    def lora_rank(self) -> int:
        by_size = _LORA_RANK if self.settings.init and self.sizes.stack.weights > _MOST_WEIGHTS_TRAINED_WHOLE else 0
        return by_size if self.settings.lora_rank is None else self.settings.lora_rank

    def views(self) -> list[ViewGroup]:
        least, most = (min(1.0, self.sizes.view_share * zoom) ** 2 for zoom in (1 / _ZOOM, _ZOOM))
        return [ViewGroup(2, self.sizes.view_px, least, self.settings.stain_jitter, self.settings.colour_jitter, most)]

    def cost(self, value_bytes: int) -> TrainingCost:
        stack, values = self.sizes.stack, 3 * self.sizes.view_px**2
        flops = 3 * (stack.forward_flops + 2 * values * stack.width)
        state_bytes = 2 * 4 * stack.weights if self.lora_rank else stack.state_bytes  # Frozen and merged weights.
        return TrainingCost(2 * flops, state_bytes, 2 * (value_bytes * stack.activations + 8 * values))

    def check(self, spare_bytes: float) -> None:
        require_negatives(self)
        if not self.settings.init and (self.settings.layer_decay < 1 or self.settings.lora_rank):
            raise InputError(
                "--config adapt, pretrain.layer_decay and pretrain.lora_rank need an encoder to start from. Name one, "
                "as in --pretrain.init dinov2-small, or train a new one with --config robust."
            )
        if not self.settings.init and self.tile_px % self.sizes.patch_px:
            raise InputError(
                f"tiles.size is {self.tile_px}, but pretraining needs a multiple of {self.sizes.patch_px}."
            )

    def build(self, generator: Generator) -> None:
        from wisemae_ray.pretraining.info_nce import projection_head
        from wisemae_ray.pretraining.low_rank import add_low_rank_updates
        from wisemae_ray.pretraining.model import initialise
        from wisemae_ray.pretraining.whole_vit import new_vit, starting_vit

        if self.settings.init:
            encoder = starting_vit(self.settings.init, self.tile_px, self.seed)
        else:
            encoder = new_vit(self.settings, self.tile_px, self.sizes.patch_px, self.seed)
        if self.lora_rank:
            add_low_rank_updates(encoder.model.blocks, self.lora_rank, generator)
        # It stays in evaluation mode: dropout would draw from a state that checkpoints do not hold.
        self.model.encoder, self.model.head = encoder, projection_head(encoder.dim)
        initialise(self.model.head, generator)
        self.tiles_together = min(self.settings.contrastive_group, batch_size(self.settings, self.tiles))

    def load_encoder(self, spec: str) -> None:
        """`build` has done that."""

    def rate_shares(self) -> dict[str, float]:
        from wisemae_ray.pretraining.whole_vit import blocks_from_top

        settings = self.settings
        above = blocks_from_top(self.model.encoder.model) if settings.init else {}
        share = settings.adapt_lr / settings.lr
        return {f"encoder.model.{name}": share * settings.layer_decay**blocks for name, blocks in above.items()}

    def prepare(self, starts: range, context: DistributedContext) -> None:
        from wisemae_ray.pretraining.info_nce import GroupedInfoNce
        from wisemae_ray.pretraining.whole_vit import use_plain_attention_on_cpu

        self._info_nce = GroupedInfoNce(self.settings.contrastive_group, self.temperature, starts, context)
        use_plain_attention_on_cpu(self.model.encoder.model)

    def fuse(self, micro_batch: int, dtype: dtype) -> None:
        from wisemae_ray.pretraining.whole_vit import compile_blocks

        if not self.lora_rank:  # There each layer has a class of its own, so each block would be compiled anew.
            compile_blocks(self.model.encoder, 2 * micro_batch, self.sizes.view_px, dtype)

    def before_step(self, parts: Sequence[ViewBatch], context: DistributedContext) -> None:
        self._info_nce.before_step(parts, self._project)

    def loss(self, part: ViewBatch) -> Tensor:
        return self._info_nce.loss(self._project(part), part)[None]

    def features(self, pixels: Tensor) -> Tensor:
        from wisemae_ray.pretraining.whole_vit import features_of_tiles

        return features_of_tiles(self.model.encoder, pixels)

    def export(self, folder: UPath, tiles: TileLook) -> None:
        from wisemae_ray.pretraining.low_rank import merged_weights
        from wisemae_ray.pretraining.timm_folder import save_encoder

        encoder = self.model.encoder
        save_encoder(merged_weights(encoder.model), encoder.config, tiles, folder)

    def _project(self, part: ViewBatch) -> Tensor:
        from wisemae_ray.pretraining.info_nce import project

        return project(self.model.head, self.model.encoder(part.views[0].flatten(0, 1)))
