"""`qc`: measure and flag every slide, with no encoder and no labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from upath import UPath

from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.console import log, some
from wisemae_ray.quality.table import QC_FILE, read_quality
from wisemae_ray.runtime.slide_pool import PoolShape, SlideJob
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.estimates import tissue_tiles
from wisemae_ray.stages.slide_step import SlideStep
from wisemae_ray.stages.step import Products
from wisemae_ray.stages.study import Study
from wisemae_ray.workspace.file_sets import FileSet
from wisemae_ray.workspace.keys import Result
from wisemae_ray.workspace.ledger import SlideOutcome, read_record

ALGORITHM_VERSION = 1
_MOVE_A_MEASURE = ("mpp", "score_mpp", "size", "min_tissue", "exclude_ink")


class QcStep(SlideStep):
    stage, noun, gives = "qc", "table", "qc"

    @classmethod
    def plan(cls, study: Study, made: Products) -> dict[int, Self]:
        tiles = replace(study.config.tiles, enlarge=True)  # No tile is cut.
        decided_by = {"version": ALGORITHM_VERSION, "tiles": {name: getattr(tiles, name) for name in _MOVE_A_MEASURE}}
        job = SlideJob(
            config=replace(study.config, tiles=tiles),
            result=Result(study.out, "qc", f"mpp{tiles.mpp:g}", decided_by),
            sources=study.inputs.slides,
            work=_Checking(tiles),
            shape=PoolShape(wants_gpu=False, actors_per_gpu=4, most_actors_per_node=256),
        )
        return {0: cls(job)}

    def file_name(self, slide_id: str) -> str:
        return f"previews/{slide_id}.jpg"

    def expected_tiles(self, source: SlideSource) -> int:
        return tissue_tiles(source, self.job.config)

    def run(self) -> FileSet:
        previews, slides = super().run(), read_quality([self.result.folder])
        unusual = slides.slide_id[(slides.unusual != "")].tolist()
        for folder in (
            path.parent for kind in ("tiles", "features") for path in self.result.out.glob(f"{kind}/*/ledger")
        ):
            records = filter(None, (read_record(folder, slide_id) for slide_id in unusual))
            if names := [record.slide_id for record in records if record.is_finished and not record.measures]:
                log.warning(
                    "%s was made by release 0.1.0, which may have lost tissue of %s slides that are not ordinary H&E "
                    "(%s). To use all of it, run again with a new --out.",
                    *(folder, len(names), some(names)),
                )
        measured = slides[slides.tissue_mm2.notna() & slides.slide_id.isin(self.job.sources)]
        if len(measured):
            log.info(
                "%s of %s measured slides have a quality flag. The table is %s, and previews/ beside it has pictures.",
                *(f"{(measured['flags'] != '').sum():,}", f"{len(measured):,}", self.result.folder / QC_FILE),
            )
        return previews


@dataclass(frozen=True)
class _Checking:
    settings: TileSettings

    def outputs(self, slide_id: str) -> list[str]:
        return [f"previews/{slide_id}.jpg"]

    def prepare(self, device: str) -> None:
        """Measuring loads nothing."""

    def __call__(self, source: SlideSource, folder: UPath, threads: int, heartbeat: Callable[[], None]) -> SlideOutcome:
        from wisemae_ray.selection.measuring import check_slide

        return check_slide(source, self.settings, folder, threads=threads, heartbeat=heartbeat)
