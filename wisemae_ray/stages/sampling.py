"""Sample tiles from each labelled slide, for fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.encoders.identity import check_encoder, identify
from wisemae_ray.runtime.slide_pool import PoolShape, SlideJob, process_slides
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.embed import bag_settings, tile_settings_for
from wisemae_ray.stages.study import Study
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.keys import Result
from wisemae_ray.workspace.ledger import SlideOutcome

ALGORITHM_VERSION = 1


def sample_tiles(study: Study) -> FeatureSet:
    """Return the samples in the form of a set of features. Encoders of the same scale share them."""
    spec = study.encoders[study.folds[0]]
    config = replace(study.config, tiles=tile_settings_for(study.config, identify(spec, study.config.seed)))
    count = config.finetune.tiles_per_slide
    bag = bag_settings(config)
    decided_by = {"version": ALGORITHM_VERSION, "of": config.embed.bag, "bag": bag, "count": count, "seed": config.seed}
    job = SlideJob(
        config=config,
        result=Result(study.out, "samples", f"{count}-mpp{config.tiles.mpp:g}", decided_by),
        sources={name: study.sources[name] for name in study.splits.slide_id[study.splits.label.notna()]},
        work=_Sampling(config),
        shape=PoolShape(wants_gpu=False, actors_per_gpu=4, most_actors_per_node=256),
    )
    records = process_slides(job, lambda pending: check_encoder(spec))
    study.note_outcomes(records.values())
    done = {name: record.fingerprint for name, record in records.items() if record.status == "ok"}
    files = {name: job.result.folder / f"{name}.parquet" for name in done}
    return FeatureSet(key=job.result.key, files=files, fingerprints=done, encoder=None, tiles=config.tiles, embed=None)


@dataclass(frozen=True)
class _Sampling:
    config: Config

    def outputs(self, slide_id: str) -> list[str]:
        return [f"{slide_id}.parquet", f"colours/{slide_id}.json"]

    def prepare(self, device: str) -> None:
        """Sampling loads nothing."""

    def __call__(self, source: SlideSource, folder: UPath, threads: int, heartbeat: Callable[[], None]) -> SlideOutcome:
        from wisemae_ray.evaluation.finetuning.samples import sample_slide

        return sample_slide(source, self.config, folder / f"{source.slide_id}.parquet", threads, heartbeat)
