"""`pretrain.init`: starting from an earlier pretraining, or from a timm ViT."""

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn

from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.console import log
from wisemae_ray.encoders.backbone import Backbone, load_backbone
from wisemae_ray.encoders.sources import folder_files, parse_spec
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.architecture import PATCH_PX, PIXEL_MEAN, PIXEL_STD
from wisemae_ray.pretraining.checkpoints import load_latest
from wisemae_ray.pretraining.method import Method, build_method
from wisemae_ray.pretraining.model import VitEncoder
from wisemae_ray.workspace.files import as_path


def check_start(settings: PretrainSettings, tile_px: int) -> None:
    """Raise InputError unless the weights of `pretrain.init` fit the encoder."""
    if settings.init:
        build_method(settings, tile_px, tiles=1, seed=0).load_encoder(settings.init)


def start_from(method: Method, spec: str) -> None:
    """Take the encoder's weights, and from a result of ours also the other parts that the method inherits."""
    method.load_encoder(spec)
    kind, location = parse_spec(spec)
    earlier = load_latest(as_path(folder_files(location).spec).parent) if kind == "folder" else None
    for name in method.inherited:
        if not _take(method.model.get_submodule(name), earlier or {}, f"{name}."):
            part = name.rpartition(".")[2]
            log.warning("%s has no checkpoint with a %s of this size, so the %s starts untrained.", spec, part, part)


def _take(module: nn.Module, state: dict[str, Tensor], prefix: str) -> bool:
    """Load a module from a checkpoint's tensors, if they are all there and of its sizes."""
    found = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    fits = {name: value.shape for name, value in found.items()} == {
        name: value.shape for name, value in module.state_dict().items()
    }
    if fits:
        module.load_state_dict(found)
    return fits


@torch.no_grad()
def load_plain_vit(encoder: VitEncoder, spec: str, tile_px: int, seed: int) -> None:
    backbone, stack = load_backbone(spec, seed), encoder.stack
    vit = backbone.model
    if not isinstance(vit, VisionTransformer) or vit.patch_embed.patch_size != (PATCH_PX, PATCH_PX):
        raise InputError(f"pretrain.init {spec} is no ViT with {PATCH_PX} px patches. Use --config adapt.")
    if (len(vit.blocks), vit.embed_dim) != (stack.depth, stack.width):
        raise InputError(
            f"pretrain.init {spec} has {len(vit.blocks)} blocks of width {vit.embed_dim}, and the model to train has "
            f"{stack.depth} of width {stack.width}. "
            "Use --config adapt, or set pretrain.model, or pretrain.depth and pretrain.width, to match."
        )
    # A ViT that pools before its last norm calls that norm fc_norm.
    state = {
        name.removeprefix("fc_"): value for name, value in vit.state_dict().items() if not name.startswith("head.")
    }
    own = encoder.state_dict()
    if state.keys() != own.keys() or not _same_blocks(vit, encoder.blocks, state):
        raise InputError(
            f"pretrain.init {spec} is no plain ViT: it has layer scales, registers, or other heads or activations. "
            "Use --config adapt, or choose a plain one, such as vit_base_patch16_224.mae."
        )
    side = tile_px // PATCH_PX
    positions = state["pos_embed"]
    if vit.no_embed_class:
        positions = nn.functional.pad(positions, (0, 0, 1, 0))
    state["pos_embed"] = resample_abs_pos_embed(positions, [side, side])
    encoder.load_state_dict(state | _for_our_normalisation(backbone))


def _same_blocks(vit: VisionTransformer, blocks: nn.Module, state: dict[str, Tensor]) -> bool:
    """Weights do not tell the number of heads or the activation, so compare what the blocks compute."""
    tokens = torch.randn(1, 8, vit.embed_dim, generator=torch.Generator().manual_seed(0))
    if not _take(blocks, state, "blocks."):
        return False
    expected = vit.blocks(tokens)
    return bool((blocks(tokens) - expected).norm() < 1e-3 * expected.norm())


def _for_our_normalisation(backbone: Backbone) -> dict[str, Tensor]:
    """Return the patch embedding that does on ImageNet-normalised pixels what theirs does on its own."""
    mean, std = 255 * torch.tensor(PIXEL_MEAN), 255 * torch.tensor(PIXEL_STD)
    projection = backbone.model.patch_embed.proj
    return {
        "patch_embed.proj.weight": projection.weight * (std / backbone.std)[:, None, None],
        "patch_embed.proj.bias": projection.bias
        + projection.weight.sum((2, 3)) @ ((mean - backbone.mean) / backbone.std),
    }
