"""`embed`: a bag of features for each slide, read from the slides themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from upath import UPath

from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.root import Config
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.runtime.cluster import uses_cluster
from wisemae_ray.runtime.slide_pool import PoolShape, SlideJob
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.encoder_refs import EncoderRef
from wisemae_ray.stages.estimates import bag_tiles
from wisemae_ray.stages.inputs import TRAINED_ON_FILE, WEIGHTS_DIGEST_FILE
from wisemae_ray.stages.slide_step import SlideStep
from wisemae_ray.stages.step import Cost, Products
from wisemae_ray.stages.study import Study
from wisemae_ray.stages.tiles import selection_settings
from wisemae_ray.workspace.file_sets import FeatureRecipe, FileSet
from wisemae_ray.workspace.files import as_path, read_json, unless_read_only, write_json
from wisemae_ray.workspace.keys import Result, decisive
from wisemae_ray.workspace.ledger import SlideOutcome
from wisemae_ray.workspace.provenance import Provenance

ALGORITHM_VERSION = 1
_ONLY_CHOOSE_REGIONS = ("score_mpp", "wavelet", "keep", "max_per_slide", "strategy", "children")


def at_level(config: Config, level: int) -> Config:
    """Each level is half the magnification of the one before."""
    mpp = config.tiles.tile_mpp * 2**level
    return replace(config, tiles=replace(config.tiles, mpp=mpp, score_mpp=max(config.tiles.score_mpp, mpp)))


def bag_settings(config: Config) -> dict[str, Any]:
    """Return all that decides which tiles are in a bag. No choice of regions changes a bag of all tissue."""
    if config.embed.bag == "selected":
        return selection_settings(config)
    tiles = {name: value for name, value in decisive(config.tiles).items() if name not in _ONLY_CHOOSE_REGIONS}
    return {"version": selection_settings(config)["version"], "tiles": tiles}


def features_result(config: Config, encoder: EncoderRef, prefix: str = "") -> Result:
    decided_by = {"version": ALGORITHM_VERSION, "embed": decisive(config.embed), "bag": bag_settings(config)}

    def named(name: str, origin: str | None) -> Result:
        return Result(
            as_path(config.out), "features", f"{prefix}{name}-mpp{config.tiles.mpp:g}", decided_by | {"encoder": origin}
        )

    # An encoder that was deleted and trained again has its old key, but other weights.
    made_with = named(encoder.name, encoder.origin).folder / WEIGHTS_DIGEST_FILE
    if encoder.weights and made_with.exists() and read_json(made_with) != encoder.weights:
        return named("wisemae", encoder.weights)
    return named(encoder.name, encoder.origin)


@dataclass(frozen=True, eq=False)
class EmbedStep(SlideStep):
    stage, noun, gives = "embed", "feature set", "features"
    encoder: EncoderRef

    @classmethod
    def plan(cls, study: Study, made: Products) -> dict[tuple[int, int], Self]:
        predicts, slides = "predict" in study.goals, study.inputs.slides

        def step(encoder: EncoderRef, level: int) -> Any:
            config = at_level(study.config, level)
            job = SlideJob(
                config=config,
                # A new slide may have the ID of one whose features the workspace's results rest on.
                result=features_result(config, encoder, "predict-" if predicts else ""),
                sources=slides,
                work=_Embedding(encoder.spec, encoder.weights or "", config.seed, config.tiles, config.embed),
                # One process cannot decode as fast as a GPU embeds, and two hide each other's opening and writing.
                shape=PoolShape(wants_gpu=True, actors_per_gpu=2, most_actors_per_node=4),
                in_process=predicts and len(slides) == 1 and not uses_cluster(),
            )
            return cls(job, encoder)

        levels = range(study.config.mil.levels if predicts or "mil" in study.goals else 1)
        return {(fold, level): step(encoder, level) for fold, encoder in made.encoders.items() for level in levels}

    def file_name(self, slide_id: str) -> str:
        return f"{slide_id}.h5"

    def expected_tiles(self, source: SlideSource) -> int:
        return bag_tiles(source, self.job.config)

    def cost(self) -> Cost:
        cost = super().cost()
        return replace(cost, flops=cost.tiles * self.encoder.tile_flops())

    def before_work(self) -> None:
        write_json(self.result.folder / WEIGHTS_DIGEST_FILE, self.encoder.weights)

    def run(self) -> FileSet:
        features = super().run()
        # The features may be copied, or outlast their encoder.
        seen, record = self.encoder.seen, self.result.folder / TRAINED_ON_FILE
        if not record.exists() and (not seen.is_unknown or seen.hashes()):
            with unless_read_only():
                seen.write(record)
        return features

    def output(self, tiles: Mapping[str, int], **known: Any) -> FileSet:
        config = self.job.config
        recipe = FeatureRecipe(encoder=self.encoder.spec, seed=config.seed, tiles=config.tiles, embed=config.embed)
        return super().output(tiles, provenance=Provenance(weights=self.encoder.weights), recipe=recipe, **known)


@dataclass
class _Embedding:
    spec: str
    weights: str
    seed: int
    tiles: TileSettings
    settings: EmbedSettings

    def outputs(self, slide_id: str) -> list[str]:
        return [f"{slide_id}.h5", f"thumbnails/{slide_id}.jpg", f"previews/{slide_id}.jpg"]

    def prepare(self, device: str) -> None:
        from wisemae_ray.encoders.loading import load_encoder

        self.encoder = load_encoder(self.spec, self.seed, device, self.settings)

    def __call__(self, source: SlideSource, folder: UPath, threads: int, heartbeat: Callable[[], None]) -> SlideOutcome:
        import torch

        from wisemae_ray.encoders.embedding import embed_slide

        torch.set_num_threads(threads)  # A slide that is much of the work gets more than its worker's share.
        return embed_slide(
            source,
            self.encoder,
            self.tiles,
            self.settings,
            folder,
            seed=self.seed,
            weights=self.weights,
            threads=threads,
            heartbeat=heartbeat,
        )
