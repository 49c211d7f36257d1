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
from wisemae_ray.pretraining.model import MaskedAutoencoder
from wisemae_ray.pretraining.objectives import Contrastive, Objective, build_objective
from wisemae_ray.workspace.files import as_path


def check_start(settings: PretrainSettings, tile_px: int) -> None:
    """Raise InputError unless the weights of `pretrain.init` fit the encoder."""
    if settings.init:
        _load_encoder(build_objective(settings, tile_px, tiles=1, seed=0).autoencoder, settings.init, seed=0)


def start_from(objective: Objective, spec: str, seed: int) -> None:
    """Take the encoder's weights, and from a result of ours also the decoder and the projection head."""
    _load_encoder(objective.autoencoder, spec, seed)
    kind, location = parse_spec(spec)
    earlier = load_latest(as_path(folder_files(location).spec).parent) if kind == "folder" else None
    if not _take(objective.autoencoder.decoder, earlier or {}, "autoencoder.decoder."):
        log.warning("%s has no checkpoint with a decoder of this size, so the decoder starts untrained.", spec)
    if isinstance(objective, Contrastive):
        _take(objective.head, earlier or {}, "head.")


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
def _load_encoder(autoencoder: MaskedAutoencoder, spec: str, seed: int) -> None:
    backbone, stack = load_backbone(spec, seed), autoencoder.shape.encoder
    vit = backbone.model
    if not isinstance(vit, VisionTransformer) or vit.patch_embed.patch_size != (PATCH_PX, PATCH_PX):
        raise InputError(f"pretrain.init {spec} is no ViT with {PATCH_PX} px patches. Choose one that is.")
    if (len(vit.blocks), vit.embed_dim) != (stack.depth, stack.width):
        raise InputError(
            f"pretrain.init {spec} has {len(vit.blocks)} blocks of width {vit.embed_dim}, and the model to train has "
            f"{stack.depth} of width {stack.width}. Set pretrain.model, or pretrain.depth and pretrain.width, to match."
        )
    # A ViT that pools before its last norm calls that norm fc_norm.
    state = {
        name.removeprefix("fc_"): value for name, value in vit.state_dict().items() if not name.startswith("head.")
    }
    own = autoencoder.encoder.state_dict()
    if state.keys() != own.keys() or not _same_blocks(vit, autoencoder, state):
        raise InputError(
            f"pretrain.init {spec} is no plain ViT: it has layer scales, registers, or other heads or activations. "
            "Choose a plain one, such as vit_base_patch16_224.mae, or use this one as it is with --encoder."
        )
    side = autoencoder.shape.tile_px // PATCH_PX
    positions = state["pos_embed"]
    if vit.no_embed_class:
        positions = nn.functional.pad(positions, (0, 0, 1, 0))
    state["pos_embed"] = resample_abs_pos_embed(positions, [side, side])
    autoencoder.encoder.load_state_dict(state | _for_our_normalisation(backbone))


def _same_blocks(vit: VisionTransformer, autoencoder: MaskedAutoencoder, state: dict[str, Tensor]) -> bool:
    """Weights do not tell the number of heads or the activation, so compare what the blocks compute."""
    blocks = autoencoder.encoder.blocks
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
