"""The features that a saved classifier needs of new slides, made as they were in training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from joblib import cpu_count
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.encoders.identity import check_encoder
from wisemae_ray.errors import InputError, SlideError
from wisemae_ray.runtime.cluster import uses_cluster
from wisemae_ray.runtime.placement import local_device
from wisemae_ray.runtime.slide_pool import SlideJob, process_slides
from wisemae_ray.runtime.slide_worker import fingerprint_of, hung_for, reader_failure, require_unchanged
from wisemae_ray.runtime.watchdog import StalledError, watched
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.embed import embed_job
from wisemae_ray.workspace.keys import decisive
from wisemae_ray.workspace.ledger import SlideRecord

if TYPE_CHECKING:
    from wisemae_ray.classifiers.saved import Classifier, SavedFold


@dataclass
class NewBags:
    files: list[list[Mapping[str, UPath]]]  # By fold and level. A slide with no tiles has no file.
    failed: dict[str, str] = field(default_factory=dict)  # Slide ID to cause.
    enlarged: set[str] = field(default_factory=set)


def embed_for(classifier: "Classifier", config: Config, sources: Mapping[str, SlideSource], scratch: UPath) -> NewBags:
    """A lone slide is embedded in this process, into `scratch`. Others go through `embed`, into the workspace."""
    if classifier.in_areas and not config.tiles.include_areas:
        raise InputError(
            f"{config.model} was trained on drawn areas only, and would misjudge whole slides. "
            "Draw the same kind of areas on these slides, and give their folder as --tiles.include_areas."
        )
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


def keeps_features(sources: Mapping[str, SlideSource]) -> bool:
    return len(sources) > 1 or (bool(sources) and uses_cluster())


def _as_trained(config: Config, fold: "SavedFold") -> Config:
    """Take all that decides features from the model, and the rest, such as the reader, from the user."""
    assert fold.embed
    # The model's scale is fixed, so enlarging is the only way to use it on coarser slides.
    tiles = replace(config.tiles, **decisive(fold.tiles[0]), enlarge=True)
    return replace(config, tiles=tiles, embed=replace(config.embed, **decisive(fold.embed)), seed=fold.encoder_seed)


def _embed(
    config: Config, sources: Mapping[str, SlideSource], spec: str, coarser: int, scratch: UPath, bags: NewBags
) -> Mapping[str, UPath]:
    job = embed_job(config, sources, spec, coarser)
    if keeps_features(sources):
        # A folder of its own: a new slide may have the ID of one whose features the workspace's results rest on.
        job = replace(job, result=replace(job.result, name=f"predict-{job.result.name}"))
        folder, records = job.result.folder, list(process_slides(job, lambda pending: check_encoder(spec)).values())
    else:
        folder, records = scratch, [_embed_here(job, scratch)]
    bags.failed |= {record.slide_id: record.reason for record in records if record.status == "failed"}
    bags.enlarged |= {record.slide_id for record in records if record.outcome and record.outcome.enlarged}
    return {record.slide_id: folder / f"{record.slide_id}.h5" for record in records if record.tiles}


def _embed_here(job: SlideJob, folder: UPath) -> SlideRecord:
    (source,) = job.sources.values()
    record = partial(SlideRecord, slide_id=source.slide_id, fingerprint=source.fingerprint)
    if source.problem:
        return record(status="failed", reason=source.problem)
    tiles = job.config.tiles
    fingerprint = fingerprint_of(source, tiles)
    job.work.prepare(local_device(job.config))
    try:
        outcome = watched(partial(job.work, source, folder, cpu_count()), tiles.stall_timeout_s)
        require_unchanged(source, fingerprint, tiles)
    except SlideError as error:
        return record(status="failed", reason=str(error))
    except StalledError:
        return record(status="failed", reason=reader_failure(source, hung_for(tiles)))
    return record(status="ok" if outcome.tiles else "empty", outcome=outcome)
