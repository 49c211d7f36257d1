"""What a fine-tuning run leaves: its encoder as a timm folder, its head, and the record of what it has seen."""

from upath import UPath

from wisemae_ray.cohort.seen import Seen
from wisemae_ray.encoders.backbone import save_backbone
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.evaluation.finetuning.model import TileClassifier
from wisemae_ray.targets.target import Target
from wisemae_ray.workspace.files import write_json, write_table
from wisemae_ray.workspace.tensors import write_tensors


def save_finetuned(model: TileClassifier, target: Target, seen: Seen, tiles: TileLook, folder: UPath) -> None:
    """The record is written first, so that the encoder never loads without it."""
    write_table(folder / "slides.csv", seen.slides[["slide_id", "patient", "content"]].drop_duplicates())
    seen.write_for_encoder(folder / "model")
    write_tensors(folder / "head.safetensors", model.head.state_dict())
    write_json(folder / "head.json", target.description())
    model.backbone.config = model.backbone.config | tiles.for_config()
    save_backbone(model.backbone, folder / "model")
