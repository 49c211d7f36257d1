"""`embed`: a bag of features for each slide, read from the slides themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from upath import UPath

from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.root import Config
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.encoders.identity import EncoderIdentity, identify, tile_flops
from wisemae_ray.encoders.sources import parse_spec
from wisemae_ray.runtime.slide_pool import PoolShape, SlideJob, process_slides
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.stages.estimates import bag_tiles, refuse_days_on_cpu
from wisemae_ray.stages.tiles import selection_settings
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.files import as_path, read_json, write_json
from wisemae_ray.workspace.keys import Result, decisive, digest, read_settings
from wisemae_ray.workspace.ledger import SlideOutcome, SlideRecord

ALGORITHM_VERSION = 1
_ONLY_CHOOSE_REGIONS = ("score_mpp", "wavelet", "keep", "max_per_slide", "strategy", "children")


def tile_settings_for(config: Config, identity: EncoderIdentity, coarser: int = 1) -> TileSettings:
    """Our encoders bring the scale at which they were trained. `coarser` multiplies it."""
    tiles = config.tiles
    mpp = (identity.mpp or tiles.mpp) * coarser
    size = identity.tile_px if identity.mpp and identity.tile_px else tiles.size
    return replace(tiles, mpp=mpp, size=size, score_mpp=max(tiles.score_mpp, mpp))


def bag_settings(config: Config) -> dict[str, Any]:
    """Return all that decides which tiles are in a bag. No choice of regions changes a bag of all tissue."""
    if config.embed.bag == "selected":
        return selection_settings(config)
    tiles = {name: value for name, value in decisive(config.tiles).items() if name not in _ONLY_CHOOSE_REGIONS}
    return {"version": selection_settings(config)["version"], "tiles": tiles}


def features_result(config: Config, name: str, encoder: str) -> Result:
    """`encoder` is the hash of the encoder's key if a workspace made it, and else of its weights."""
    decided_by = {
        "version": ALGORITHM_VERSION,
        "encoder": encoder,
        "embed": decisive(config.embed),
        "bag": bag_settings(config),
    }
    return Result(as_path(config.out), "features", f"{name}-mpp{config.tiles.mpp:g}", decided_by)


def embed_job(config: Config, sources: Mapping[str, SlideSource], spec: str, coarser: int = 1) -> SlideJob:
    identity = identify(spec, config.seed)
    config = replace(config, tiles=tile_settings_for(config, identity, coarser))
    result = features_result(config, *_name_and_origin(identity))
    # An encoder that was deleted and trained again has its old key, but other weights.
    weights = result.folder / "weights.json"
    if weights.exists() and read_json(weights) != identity.digest:
        result = features_result(config, identity.name, identity.digest)
    return SlideJob(
        config=config,
        result=result,
        sources=sources,
        work=_Embedding(identity.spec, identity.digest, config.seed, config.tiles, config.embed),
        # One process cannot decode as fast as a GPU embeds, and two hide each other's opening and writing.
        shape=PoolShape(wants_gpu=True, actors_per_gpu=2, most_actors_per_node=4),
    )


def embed_slides(
    config: Config, sources: Mapping[str, SlideSource], spec: str, coarser: int = 1
) -> tuple[FeatureSet, dict[str, SlideRecord]]:
    job = embed_job(config, sources, spec, coarser)
    work, folder = job.work, job.result.folder
    assert isinstance(work, _Embedding)

    def before_work(pending: list[SlideSource]) -> None:
        tiles = sum(bag_tiles(source, job.config) for source in pending)
        # Counting loads the encoder, which also refuses one that cannot be loaded.
        refuse_days_on_cpu(config, f"Embedding about {tiles:,} tiles", tiles * tile_flops(spec))
        write_json(folder / "weights.json", work.weights)

    records = process_slides(job, before_work)
    done = {slide_id: record for slide_id, record in sorted(records.items()) if record.status == "ok"}
    features = FeatureSet(
        key=job.result.key,
        files={slide_id: folder / f"{slide_id}.h5" for slide_id in done},
        fingerprints={slide_id: record.fingerprint for slide_id, record in done.items()},
        encoder=work.spec,
        tiles=work.tiles,
        embed=work.settings,
    )
    return features, records


def _name_and_origin(identity: EncoderIdentity) -> tuple[str, str]:
    if parse_spec(identity.spec)[0] == "folder":
        folder = as_path(identity.spec)
        for home in (folder, folder.parent):
            if (home / "model").exists() and (home / "slides.csv").exists() and (home / "settings.json").exists():
                settings = read_settings(home)["settings"]
                return encoder_name(settings["pretrain"]), digest(settings)
    return identity.name, identity.digest


def encoder_name(pretrain: Mapping[str, object]) -> str:
    return f"{pretrain['model']}-{pretrain['objective']}"


@dataclass
class _Embedding:
    spec: str
    weights: str
    seed: int
    tiles: TileSettings
    settings: EmbedSettings

    def outputs(self, slide_id: str) -> list[str]:
        return [f"{slide_id}.h5", f"thumbnails/{slide_id}.jpg"]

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
            threads=threads,
            heartbeat=heartbeat,
        )
