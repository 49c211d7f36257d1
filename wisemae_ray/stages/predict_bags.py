"""The features that a saved classifier needs of new slides, made as they were in training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.errors import InputError, SlideError
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.cluster import uses_cluster
from wisemae_ray.stages.embed import embed_job, embed_slides
from wisemae_ray.stages.embedded import local_cores
from wisemae_ray.stages.placement import local_device
from wisemae_ray.workspace.keys import decisive

if TYPE_CHECKING:
    from wisemae_ray.classifiers.saved import Classifier, SavedFold


@dataclass
class NewBags:
    files: list[list[Mapping[str, UPath]]]  # By fold and level. A slide with no tiles has no file.
    failed: dict[str, str] = field(default_factory=dict)  # Slide ID to cause.
    enlarged: set[str] = field(default_factory=set)


def embed_for(classifier: "Classifier", config: Config, sources: Mapping[str, SlideSource], scratch: UPath) -> NewBags:
    """A lone slide is embedded in this process, into `scratch`. Others go through `embed`, into the workspace."""
    bags = NewBags([])
    made: dict[str, list[Mapping[str, UPath]]] = {}
    for fold in classifier.folds:
        if not fold.encoder:
            raise InputError(
                f"{config.model} was trained on supplied features, so it needs --features in place of --slides."
            )
        if fold.encoder not in made:
            trained = _as_trained(config, fold)
            made[fold.encoder] = [
                _embed(trained, sources, fold.encoder, 2**level, scratch / f"{len(made)}-{level}", bags)
                for level in range(len(fold.tiles))
            ]
        bags.files.append(made[fold.encoder])
    return bags


def _as_trained(config: Config, fold: "SavedFold") -> Config:
    """Take all that decides features from the model, and the rest, such as the reader, from the user."""
    assert fold.embed
    # The model's scale is fixed, so enlarging is the only way to use it on coarser slides.
    tiles = replace(config.tiles, **decisive(fold.tiles[0]), enlarge=True)
    return replace(config, tiles=tiles, embed=replace(config.embed, **decisive(fold.embed)), seed=fold.encoder_seed)


def _embed(
    config: Config, sources: Mapping[str, SlideSource], spec: str, coarser: int, scratch: UPath, bags: NewBags
) -> Mapping[str, UPath]:
    if len(sources) > 1 or uses_cluster():
        features, records = embed_slides(config, sources, spec, coarser)
        bags.failed |= {name: record.reason for name, record in records.items() if record.status == "failed"}
        bags.enlarged |= {name for name, record in records.items() if record.outcome and record.outcome.enlarged}
        return features.files
    ((name, source),) = sources.items()
    if source.problem:
        bags.failed[name] = source.problem
        return {}
    work = embed_job(config, sources, spec, coarser).work
    work.prepare(local_device(config), local_cores())
    try:
        outcome = work(source, scratch, local_cores(), lambda: None)
    except SlideError as error:
        bags.failed[name] = str(error)
        return {}
    bags.enlarged |= {name} if outcome.enlarged else set()
    return {name: scratch / f"{name}.h5"} if outcome.tiles else {}
