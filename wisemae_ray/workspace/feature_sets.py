"""The feature files of a cohort, as the classifiers and probes receive them."""

from collections.abc import Mapping
from dataclasses import dataclass

from upath import UPath

from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.tiles import TileSettings


@dataclass(frozen=True, kw_only=True)
class FeatureSet:
    """Bags by slide ID. `encoder`, `tiles` and `embed` are None for files that the user brought."""

    key: str
    files: Mapping[str, UPath]
    fingerprints: Mapping[str, str]
    encoder: str | None  # What `load_encoder` takes.
    tiles: TileSettings | None
    embed: EmbedSettings | None
