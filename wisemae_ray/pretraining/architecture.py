"""The sizes of the autoencoder, and the costs that follow from them. Planning imports this, so it has no torch."""

from dataclasses import dataclass
from typing import Self

from wisemae_ray.config.pretrain import PretrainSettings

PATCH_PX = 16
PATCH_VALUES = PATCH_PX * PATCH_PX * 3
MLP_RATIO = 4
PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)

# Encoder depth, encoder width, decoder width.
_SIZES = {"tiny": (12, 192, 128), "small": (12, 384, 256), "base": (12, 768, 512), "large": (24, 1024, 512)}


@dataclass(frozen=True, kw_only=True)
class Stack:
    """A run of transformer blocks, and the tokens that pass through it in training."""

    depth: int
    width: int
    heads: int
    tokens: int

    @classmethod
    def of_encoder(cls, settings: PretrainSettings, tokens: int) -> Self:
        depth, width, _ = _SIZES[settings.model]
        width = settings.width or width
        heads = width // (64 if width % 64 == 0 else 32)
        return cls(depth=settings.depth or depth, width=width, heads=heads, tokens=tokens)

    @property
    def state_bytes(self) -> int:
        """Weights, gradients, AdamW's two moments and working copies, at four bytes each."""
        return 6 * 4 * self.weights

    @property
    def weights(self) -> int:
        return self.depth * (4 + 2 * MLP_RATIO) * self.width**2

    @property
    def forward_flops(self) -> int:
        return self.tokens * (2 * self.weights + 4 * self.depth * self.tokens * self.width)

    @property
    def activations(self) -> int:
        """Values of one tile that the backward pass needs, with one block more for its own gradients."""
        return (self.depth + 1) * self.tokens * self.width * (10 + 2 * MLP_RATIO)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    tile_px: int
    patches: int
    visible: int
    encoder: Stack
    decoder: Stack

    @classmethod
    def of(cls, settings: PretrainSettings, tile_px: int) -> Self:
        decoder_width = settings.decoder_width or _SIZES[settings.model][2]
        patches = (tile_px // PATCH_PX) ** 2
        visible = int(patches * (1 - settings.mask_ratio))
        return cls(
            tile_px=tile_px,
            patches=patches,
            visible=visible,
            encoder=Stack.of_encoder(settings, tokens=1 + visible),
            decoder=Stack(
                depth=settings.decoder_depth, width=decoder_width, heads=decoder_width // 32, tokens=1 + patches
            ),
        )

    @property
    def flops_per_view(self) -> int:
        """Forward and backward, which costs twice the forward."""
        embedding = self.visible * (PATCH_VALUES + self.decoder.width) * self.encoder.width
        head = (self.patches - self.visible) * self.decoder.width * PATCH_VALUES
        return 3 * (self.encoder.forward_flops + self.decoder.forward_flops + 2 * (embedding + head))

    @property
    def state_bytes(self) -> int:
        return self.encoder.state_bytes + self.decoder.state_bytes

    def view_bytes(self, value_bytes: int) -> int:
        """Memory that one more view in a micro-batch takes."""
        pixels = 4 * 4 * self.patches * PATCH_VALUES
        return value_bytes * (self.encoder.activations + self.decoder.activations) + pixels
