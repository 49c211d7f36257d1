"""The masked autoencoder's loss: the squared error of the hidden patches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.architecture import PATCH_PX, Architecture
from wisemae_ray.pretraining.method import Method, TrainingCost, ViewGroup

if TYPE_CHECKING:
    from torch import Generator, Tensor, dtype
    from upath import UPath

    from wisemae_ray.encoders.tile_look import TileLook
    from wisemae_ray.pretraining.loader import ViewBatch


class Mae(Method):
    own_settings: tuple[str, ...] = ("decoder_depth", "decoder_width", "mask_ratio", "norm_pix", "min_crop")
    logged_terms = ("reconstruction_loss",)
    inherited: tuple[str, ...] = ("autoencoder.decoder",)
    copies = 1  # Views of each tile, each with a mask of its own.

    @property
    def shape(self) -> Architecture:
        return Architecture.of(self.settings, self.tile_px)

    def views(self) -> list[ViewGroup]:
        settings = self.settings
        return [ViewGroup(self.copies, self.tile_px, settings.min_crop, settings.stain_jitter, settings.colour_jitter)]

    def cost(self, value_bytes: int) -> TrainingCost:
        shape, copies = self.shape, self.copies
        return TrainingCost(copies * shape.flops_per_view, shape.state_bytes, copies * shape.view_bytes(value_bytes))

    def check(self, spare_bytes: float) -> None:
        if self.tile_px % PATCH_PX:
            raise InputError(f"tiles.size is {self.tile_px}, but pretraining needs a multiple of {PATCH_PX}.")
        visible, patches = self.shape.visible, self.shape.patches
        if not 0 < visible < patches:
            raise InputError(
                f"pretrain.mask_ratio {self.settings.mask_ratio:g} leaves {visible} of a tile's {patches} patches "
                "visible. Choose a ratio, or a larger tiles.size, that hides some and leaves some."
            )

    def draw_masks(self, random: np.random.Generator, tiles: int, kept: slice) -> np.ndarray:
        """Return (tiles, copies, patches): each view's patch numbers in random order, the visible ones first."""
        return random.random((tiles, self.copies, self.shape.patches))[kept].argsort(axis=2)

    def build(self, generator: Generator) -> None:
        from wisemae_ray.pretraining.model import MaskedAutoencoder

        self.model.autoencoder = MaskedAutoencoder(self.shape, self.settings.norm_pix, generator)

    def load_encoder(self, spec: str) -> None:
        from wisemae_ray.pretraining.starting_weights import load_plain_vit

        load_plain_vit(self.model.autoencoder.encoder, spec, self.tile_px, self.seed)

    def fuse(self, micro_batch: int, dtype: dtype) -> None:
        from wisemae_ray.pretraining.fused.fusing import fuse

        fuse(self.model.autoencoder, micro_batch * self.copies, dtype)

    def loss(self, part: ViewBatch) -> Tensor:
        import torch

        result = self.model.autoencoder(part.views[0].flatten(0, 1), part.masks.flatten(0, 1))
        error = result.error / self.copies
        with torch.autocast(error.device.type, enabled=False):
            return torch.stack([error + self.feature_loss(result.encoded, part), error.detach()])

    def feature_loss(self, encoded: Tensor, part: ViewBatch) -> Tensor | float:
        """Return what a subclass adds for the encoder's output, weighted and summed over the tiles."""
        return 0.0

    def encode(self, part: ViewBatch) -> Tensor:
        return self.model.autoencoder.encode(part.views[0].flatten(0, 1), part.masks.flatten(0, 1))

    def features(self, pixels: Tensor) -> Tensor:
        import torch

        from wisemae_ray.pretraining.model import pick_patches

        model = self.model.autoencoder
        indices = torch.arange(self.shape.patches, device=pixels.device).expand(len(pixels), -1)
        return model.encoder(model.normalise(pick_patches(pixels, indices)), indices)[:, 1:].mean(dim=1)

    def validate(self, pixels: Tensor, random: np.random.Generator, micro_batch: int) -> tuple[float, np.ndarray]:
        from wisemae_ray.pretraining.reconstruction import reconstruct

        shuffles = random.random((len(pixels), self.shape.patches)).argsort(axis=1)
        return reconstruct(self.model.autoencoder, pixels, shuffles, micro_batch)

    def export(self, folder: UPath, tiles: TileLook) -> None:
        from wisemae_ray.pretraining.timm_folder import save_encoder, vit_config

        weights = self.model.autoencoder.encoder.state_dict()
        save_encoder(weights, vit_config(self.settings, self.tile_px), tiles, folder)
