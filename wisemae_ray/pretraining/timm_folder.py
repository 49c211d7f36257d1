"""The encoder as timm knows it: `timm.create_model("local-dir:FOLDER", pretrained=True)`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from upath import UPath

from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.encoders.sources import CONFIG_FILE, WEIGHTS_FILE
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.pretraining.architecture import PATCH_PX, PIXEL_MEAN, PIXEL_STD, Architecture
from wisemae_ray.workspace.files import write_json
from wisemae_ray.workspace.tensors import write_tensors


def vit_config(settings: PretrainSettings, tile_px: int) -> dict[str, Any]:
    """Describe a plain ViT of the settings' size, which gives the mean of the patch tokens after the last norm."""
    stack = Architecture.of(settings, tile_px).encoder
    sizes = {"img_size": tile_px, "embed_dim": stack.width, "depth": stack.depth, "num_heads": stack.heads}
    return {
        "architecture": f"vit_{settings.model}_patch{PATCH_PX}_224",
        "num_classes": 0,
        "model_args": sizes | {"global_pool": "avg", "fc_norm": False},
        "pretrained_cfg": {
            "input_size": [3, tile_px, tile_px],
            "crop_pct": 1.0,
            "mean": list(PIXEL_MEAN),
            "std": list(PIXEL_STD),
        },
    }


def save_encoder(weights: Mapping[str, Tensor], config: dict[str, Any], tiles: TileLook, folder: UPath) -> None:
    write_tensors(folder / WEIGHTS_FILE, dict(weights))
    write_json(folder / CONFIG_FILE, config | tiles.for_config())
