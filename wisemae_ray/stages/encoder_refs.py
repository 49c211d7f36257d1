"""An encoder as the plan knows it, whether it is the user's, finished, or still to be pretrained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from upath import UPath

from wisemae_ray.cohort.seen import Seen
from wisemae_ray.encoders.identity import count_flops, identify
from wisemae_ray.encoders.sources import parse_spec
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.pretraining.job import is_finished
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.keys import digest, read_settings


@dataclass(frozen=True, kw_only=True)
class EncoderRef:
    spec: str  # What `load_encoder` takes.
    name: str  # For the readable part of keys.
    origin: str  # The hash in its key if a workspace made it, and else that of its weights.
    weights: str | None  # Their hash. None until it is pretrained.
    tiles: TileLook
    seen: Seen
    result: UPath | None = None  # OUT/encoders/KEY, of any workspace.

    def tile_flops(self) -> float:
        """Counting loads the encoder, which also refuses one that cannot be loaded."""
        return count_flops(self.spec, self.weights) if self.weights else 0.0


def encoder_name(recipe: Mapping[str, Any]) -> str:
    pretrain = recipe["pretrain"]
    return f"{'adapted' if recipe.get('adapted') else pretrain['model']}-{pretrain['objective']}"


def find_encoder(spec: str, seed: int, out: UPath, decided_by: Mapping[str, Any] | None = None) -> EncoderRef:
    """`decided_by` is what the key of a result of `pretrain` covers, where the caller knows it."""
    identity = identify(spec, seed)
    name, origin, seen, result = identity.name, identity.digest, Seen(), None
    if name == "wisemae" and parse_spec(identity.spec)[0] == "folder":
        model = as_path(identity.spec)
        if model.name == "model" and (
            decided_by or all((model.parent / file).exists() for file in ("slides.csv", "settings.json"))
        ):
            result = model.parent
            settings = decided_by or read_settings(result)["settings"]
            name, origin = encoder_name(settings), digest(settings)
        seen = Seen.of_encoder(model)
    if identity.name == "wisemae" and seen.slides.empty:  # A model folder names nobody, but its original may be here.
        finished = (listing for listing in (out / "encoders").glob("*/slides.csv") if is_finished(listing.parent))
        listing = next((found for found in finished if identify(str(found.parent), 0).digest == origin), None)
        seen = Seen.of_encoder(listing.parent / "model") if listing else seen or Seen(is_unknown=True)
    return EncoderRef(
        spec=identity.spec,
        name=name,
        origin=origin,
        weights=identity.digest,
        tiles=identity.tiles,
        seen=seen,
        result=result,
    )
