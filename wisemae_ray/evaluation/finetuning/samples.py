"""A random sample of a slide's bag, kept as a shard so that runs and sweeps read each slide once."""

import zlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.encoders.embedding import outcome_of
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.colour import bag_histogram
from wisemae_ray.selection.bags import open_bag
from wisemae_ray.slides.squares import resized
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.workspace.files import read_json, write_json
from wisemae_ray.workspace.ledger import SlideOutcome
from wisemae_ray.workspace.shards import encode_tile, write_shard


def sample_slide(
    source: SlideSource, config: Config, shard: UPath, threads: int, heartbeat: Callable[[], None]
) -> SlideOutcome:
    """Write the shard, and beside it the whole bag's colour histogram. An empty slide gets neither."""
    tiles = config.tiles
    with open_bag(
        source, tiles, bag=config.embed.bag, tile_px=tiles.size, seed=config.seed, threads=threads, heartbeat=heartbeat
    ) as bag:
        random = np.random.default_rng([config.seed, zlib.crc32(source.content.encode())])
        chosen = np.sort(random.permutation(len(bag.coords))[: config.finetune.tiles_per_slide])
        if len(chosen):
            size_px = bag.geometry.tile_px
            with write_shard(shard, source.fingerprint) as rows:
                for (x, y), pixels in zip(bag.coords[chosen].tolist(), bag.read(chosen), strict=True):
                    image = encode_tile(pixels)
                    rows.add(slide_id=source.slide_id, x=x, y=y, size=size_px, mpp=bag.mpp, energy=np.nan, image=image)
            colour = bag_histogram(bag.thumbnail(), bag.coords, size_px, (bag.width_px, bag.height_px))
            write_json(_colour_file(shard), {"histogram": colour.tolist()})
        return outcome_of(bag, len(chosen))


def read_sample(shard: UPath, side_px: int) -> np.ndarray:
    """Return (tiles, side_px, side_px, 3) uint8."""
    try:
        with shard.open("rb") as file:
            images = pq.ParquetFile(file, page_checksum_verification=True).read(["image"])["image"].to_pylist()
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{shard} cannot be read ({error}). Delete it, and run again.") from error
    return resized(np.stack([simplejpeg.decode_jpeg(image) for image in images]), side_px)


def read_colour(shard: UPath) -> np.ndarray:
    return np.array(read_json(_colour_file(shard))["histogram"])


def _colour_file(shard: UPath) -> UPath:
    return shard.parent / "colours" / f"{shard.stem}.json"
