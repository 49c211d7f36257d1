"""MAE as it is usually written: transformers' ViTMAE, fed by torchvision transforms in a DataLoader."""

import io

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_jpeg
from torchvision.transforms import InterpolationMode, v2
from transformers import ViTMAEConfig, ViTMAEForPreTraining
from transformers.models.vit_mae.modeling_vit_mae import ViTMAELayer

from wisemae_ray.pretraining.architecture import PIXEL_MEAN, PIXEL_STD
from wisemae_ray.pretraining.model import MaskedAutoencoder


class Tiles(Dataset):
    """JPEG bytes already in memory. `tuned` decodes with torchvision and leaves normalising to the device."""

    def __init__(self, jpegs: list[bytes], length: int, tile_px: int, tuned: bool) -> None:
        self.jpegs, self.length, self.tuned = jpegs, length, tuned
        crop = v2.RandomResizedCrop(tile_px, scale=(0.2, 1), interpolation=InterpolationMode.BICUBIC)
        to_floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(PIXEL_MEAN, PIXEL_STD)]
        self.transform = v2.Compose([crop, v2.RandomHorizontalFlip(), *([] if tuned else to_floats)])

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Tensor:
        jpeg = self.jpegs[index % len(self.jpegs)]
        if self.tuned:
            return self.transform(decode_jpeg(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)))
        return self.transform(Image.open(io.BytesIO(jpeg)))


def usual_loader(tiles: Tiles, batch_size: int, workers: int, pin_memory: bool = False) -> DataLoader:
    return DataLoader(tiles, batch_size, shuffle=True, drop_last=True, num_workers=workers, pin_memory=pin_memory)


def normalise(pixels: Tensor) -> Tensor:
    """Map uint8 (tiles, 3, px, px) to what the model takes."""
    return v2.functional.normalize(pixels / 255, list(PIXEL_MEAN), list(PIXEL_STD), inplace=True)


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, ViTMAELayer)]


def usual_model(ours: MaskedAutoencoder) -> ViTMAEForPreTraining:
    """Return transformers' model with our sizes, weights and position tables."""
    shape = ours.shape
    config = ViTMAEConfig(
        image_size=shape.tile_px,
        hidden_size=shape.encoder.width,
        intermediate_size=4 * shape.encoder.width,
        num_hidden_layers=shape.encoder.depth,
        num_attention_heads=shape.encoder.heads,
        decoder_hidden_size=shape.decoder.width,
        decoder_intermediate_size=4 * shape.decoder.width,
        decoder_num_hidden_layers=shape.decoder.depth,
        decoder_num_attention_heads=shape.decoder.heads,
        mask_ratio=1 - (shape.visible + 0.5) / shape.patches,
        norm_pix_loss=ours.norm_pix,
        layer_norm_eps=1e-6,
        attn_implementation="sdpa",
    )
    usual = ViTMAEForPreTraining(config)
    with torch.no_grad():
        usual.vit.embeddings.position_embeddings.copy_(ours.encoder.pos_embed)
        usual.decoder.decoder_pos_embed.copy_(ours.decoder.pos_embed)
        for parameter, theirs in counterparts(ours, usual):
            for part, their in zip(parameter.chunk(len(theirs)), theirs, strict=True):
                their.copy_(part)
    return usual


def counterparts(ours: MaskedAutoencoder, usual: ViTMAEForPreTraining) -> list[tuple[Tensor, list[Tensor]]]:
    """Pair each of our parameters with the ones of theirs that it joins."""
    modules = [
        (ours.encoder.patch_embed["proj"], [usual.vit.embeddings.patch_embeddings.projection]),
        (ours.encoder.norm, [usual.vit.layernorm]),
        (ours.decoder.embed, [usual.decoder.decoder_embed]),
        (ours.decoder.norm, [usual.decoder.decoder_norm]),
        (ours.decoder.head, [usual.decoder.decoder_pred]),
    ]
    for block, layer in zip([*ours.encoder.blocks, *ours.decoder.blocks], layers_of(usual), strict=True):
        # Their names change between releases of transformers, but their order does not.
        *qkv, projection, widening, narrowing = (m for m in layer.modules() if isinstance(m, nn.Linear))
        modules += [(block.attn.qkv, qkv), (block.attn.proj, [projection])]
        modules += [(block.mlp.fc1, [widening]), (block.mlp.fc2, [narrowing])]
        modules += [(block.norm1, [layer.layernorm_before]), (block.norm2, [layer.layernorm_after])]
    return [
        (ours.encoder.cls_token, [usual.vit.embeddings.cls_token]),
        (ours.decoder.mask_token, [usual.decoder.mask_token]),
        *(
            (getattr(own, kind), [getattr(their, kind) for their in theirs])
            for own, theirs in modules
            for kind in ("weight", "bias")
        ),
    ]


def usual_loss(model: ViTMAEForPreTraining, pixels: Tensor, shuffle: Tensor) -> Tensor:
    """Return their loss on our uint8 (tiles, px, px, 3) pixels, under our masks."""
    return model(normalise(pixels.permute(0, 3, 1, 2)), noise=shuffle.argsort(dim=1).float()).loss


def usual_optimiser(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.95), fused=True)
