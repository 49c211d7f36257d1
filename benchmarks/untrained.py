"""An encoder as it is before its pretraining."""

from pathlib import Path

from benchmarks.tile_shards import TILE_PX
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.pretraining.objectives import build_objective
from wisemae_ray.pretraining.timm_folder import save_encoder
from wisemae_ray.workspace.files import as_path


def write_untrained(settings: PretrainSettings, folder: Path, seed: int = 0) -> str:
    """Write the very weights that a pretraining with this seed starts from, as a timm folder."""
    encoder = build_objective(settings, TILE_PX, 1, seed).autoencoder.encoder
    save_encoder(encoder, settings, TILE_PX, None, as_path(folder))
    return str(folder)
