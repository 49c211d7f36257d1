"""One training of one model, described without importing torch."""

from dataclasses import dataclass, replace

from upath import UPath

from wisemae_ray.classifiers.node_cache import FeatureFile
from wisemae_ray.config.mil import MilSettings, levels_of

_ACTIVATION_BYTES_A_TILE = 45_000  # TransMIL's, the most of any one-level model.
_HIERARCHY_WEIGHT_BYTES = 2 << 30
_HIERARCHY_ACTIVATION_BYTES = 8 << 30  # At most, since a level passes on a limited number of tiles.


@dataclass(frozen=True, kw_only=True)
class Slide:
    slide_id: str
    label: int
    tiles: int  # At the finest level.
    files: tuple[FeatureFile | None, ...]  # Finest first. None where a coarser level has no tiles.


@dataclass(frozen=True, kw_only=True)
class Fold:
    dim: int
    classes: int
    train: tuple[Slide, ...]
    val: tuple[Slide, ...]
    test: tuple[Slide, ...]

    @property
    def slides(self) -> tuple[Slide, ...]:
        return (*self.train, *self.val, *self.test)

    def at_levels(self, levels: int) -> "Fold":
        """Return the fold with only each slide's finest levels."""
        if all(len(slide.files) == levels for slide in self.slides):
            return self
        train, val, test = (
            tuple(replace(slide, files=slide.files[:levels]) for slide in part)
            for part in (self.train, self.val, self.test)
        )
        return replace(self, train=train, val=val, test=test)


@dataclass(frozen=True, kw_only=True)
class Training:
    """`record` is written last, and marks it as done. A candidate of a search writes nothing else."""

    model: str
    settings: MilSettings
    seed: int
    fold: Fold
    record: UPath
    weights: UPath | None = None

    @property
    def attention(self) -> UPath:
        return self.record.with_suffix(".parquet")

    @property
    def working_bytes(self) -> int:
        """A generous guess at the memory that the largest bag takes in a step."""
        largest = max(slide.tiles for slide in self.fold.slides)
        activations, features = largest * _ACTIVATION_BYTES_A_TILE, largest * self.fold.dim * 4
        if levels_of(self.model) > 1:
            return _HIERARCHY_WEIGHT_BYTES + min(10 * activations, _HIERARCHY_ACTIVATION_BYTES) + features
        return activations + features
