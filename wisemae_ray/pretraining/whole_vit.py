"""A timm ViT that is trained on views of any size: a new one, or that of `pretrain.init` as its makers built it."""

from functools import lru_cache
from typing import Any

import torch
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn

from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.encoders.backbone import Backbone, build_backbone, load_backbone
from wisemae_ray.encoders.cards import overlay
from wisemae_ray.errors import InputError
from wisemae_ray.precision import autocast
from wisemae_ray.pretraining.architecture import Stack
from wisemae_ray.pretraining.timm_folder import vit_config

_CLASSIFIERS = ("head.", "head_dist.")
_AFTER_BLOCKS = ("norm.", "fc_norm.", "attn_pool.", *_CLASSIFIERS)


def new_vit(settings: PretrainSettings, tile_px: int, patch_px: int, seed: int) -> Backbone:
    return build_backbone(_for_views(vit_config(settings, tile_px), tile_px, patch_px), None, seed)


def starting_vit(spec: str, tile_px: int, seed: int) -> Backbone:
    """Its input shrinks to the tile, if that is smaller: enlarging costs time and shows nothing more."""
    start = _load_vit(spec, seed)
    patch_px = start.model.patch_embed.patch_size[0]
    input_px = max(1, min(start.tile_px, tile_px) // patch_px) * patch_px
    adapted = build_backbone(_for_views(start.config, input_px, patch_px), start.model.state_dict(), seed)
    # DDP waits for the gradient of everything that is trained, and the features never pass a classifier.
    for name, parameter in adapted.model.named_parameters():
        if name.startswith(_CLASSIFIERS):
            parameter.requires_grad_(bool(start.config.get("projects")))
    if adapted.model.pos_embed is not None:
        adapted.model.pos_embed.requires_grad_(False)  # Small views would distort the positions of whole tiles.
    return adapted


@lru_cache(maxsize=8)
def measure_vit(spec: str, _version: str) -> tuple[Stack, int, int]:
    """Return its blocks with the tokens that lead the patches, its patch size and its input size."""
    start = _load_vit(spec, seed=0)
    vit, heads = start.model, start.model.blocks[0].attn.num_heads
    stack = Stack(depth=len(vit.blocks), width=vit.embed_dim, heads=heads, tokens=vit.num_prefix_tokens)
    return stack, vit.patch_embed.patch_size[0], start.tile_px


def blocks_from_top(vit: Any) -> dict[str, int]:
    """Return how many blocks lie above each parameter. The last norm has none, as the last block."""
    above = {name: 0 if name.startswith(_AFTER_BLOCKS) else len(vit.blocks) for name, _ in vit.named_parameters()}
    for at, block in enumerate(vit.blocks):
        above |= {name: len(vit.blocks) - 1 - at for name, _ in block.named_parameters(f"blocks.{at}")}
    return above


def features_of_tiles(backbone: Backbone, pixels: Tensor) -> Tensor:
    if pixels.shape[1] != backbone.tile_px:
        resized = nn.functional.interpolate(
            pixels.movedim(3, 1).float(), backbone.tile_px, mode="bilinear", antialias=True
        )
        pixels = resized.movedim(1, 3)
    # torch cannot count operations on a view of a trained weight, such as the query of an attention pooling.
    weights = {name: value.detach() for name, value in backbone.named_parameters()}
    with torch.compiler.set_stance("force_eager"):  # Compiling for these other shapes would stall every worker.
        features: Tensor = torch.func.functional_call(backbone, weights, pixels)
    return features


def use_plain_attention_on_cpu(vit: Any) -> None:
    """The backward pass of the CPU's fused attention is several times slower in bfloat16."""
    for block in vit.blocks:
        block.attn.fused_attn = block.attn.fused_attn and not vit.patch_embed.proj.weight.is_cpu


def compile_blocks(backbone: Backbone, views: int, view_px: int, dtype: torch.dtype) -> None:
    """Blocks are alike, so one compilation serves all. If it raises, the model is as it was."""
    blocks, device = backbone.model.blocks, backbone.mean.device
    for block in blocks:
        block.forward = torch.compile(block.forward)
    try:
        with autocast(device, dtype):
            features = backbone(torch.zeros(views, view_px, view_px, 3, device=device))
        features.sum().backward()
    except Exception:
        for block in blocks:
            del block.forward
        raise
    finally:
        backbone.zero_grad()


def _load_vit(spec: str, seed: int) -> Backbone:
    start = load_backbone(spec, seed)
    if not _is_usual_vit(start.model):
        raise InputError(
            f"pretrain.init {spec} is no ViT of timm or transformers with the usual patches and blocks, and only those "
            "can be adapted. Choose one that is, use this one as it is with --encoder, or train it on labels with "
            "`wisemae finetune`."
        )
    return start


def _is_usual_vit(model: nn.Module) -> bool:
    return (
        isinstance(model, VisionTransformer | Eva)
        and not hasattr(model.patch_embed, "backbone")
        and all(hasattr(block, "attn") for block in model.blocks)
    )


def _for_views(config: dict[str, Any], input_px: int, patch_px: int) -> dict[str, Any]:
    arguments = {"img_size": input_px, "patch_size": patch_px, "dynamic_img_size": True}
    return overlay(config, {"model_args": arguments, "pretrained_cfg": {"input_size": [3, input_px, input_px]}})
