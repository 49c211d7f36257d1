"""An encoder as it is before its pretraining."""

from pathlib import Path

from benchmarks.tile_shards import TILE_PX
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.pretraining.method import build_method
from wisemae_ray.workspace.files import as_path


def write_untrained(settings: PretrainSettings, folder: Path, seed: int = 0) -> str:
    """Write the very weights that a pretraining with this seed starts from, as a timm folder."""
    build_method(settings, TILE_PX, 1, seed).export(as_path(folder), TileLook(tile_px=TILE_PX))
    return str(folder)
