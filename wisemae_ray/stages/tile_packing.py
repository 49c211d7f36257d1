"""Pack a folder of tile images into shards, so that an encoder can be pretrained on them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.console import progress
from wisemae_ray.stages.pretrain import Material
from wisemae_ray.stages.study import Study
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.keys import Result, digest

ALGORITHM_VERSION = 1
TILES_IN_A_SHARD = 2048


def images_result(config: Config) -> Result:
    return Result(as_path(config.out), "tiles", "images", {"version": ALGORITHM_VERSION, "size": config.tiles.size})


def pack_tiles(study: Study, fold: int) -> Material:
    """Pack the images that this fold's encoder may see. A shard is named by what it holds."""
    from wisemae_ray.evaluation.tile_images import read_tile
    from wisemae_ray.workspace.shards import write_image_shard

    side_px = study.config.tiles.size
    result = images_result(study.config)
    rows = study.pretraining_rows(fold)
    rows = rows.assign(
        content=rows.slide_id.map(study.contents), fingerprint=rows.slide_id.map(study.contents), tiles=1
    )
    paths = study.cohort.paths
    shards: dict[str, UPath] = {}
    lacking = {}
    for _, of_split in rows.groupby("split"):
        names = of_split.slide_id.tolist()
        for start in range(0, len(names), TILES_IN_A_SHARD):
            packed = names[start : start + TILES_IN_A_SHARD]
            shard = result.folder / "shards" / f"{digest([(name, study.contents[name]) for name in packed])}.parquet"
            shards |= dict.fromkeys(packed, shard)
            if not shard.exists():
                lacking[shard] = packed
    if lacking:
        total = sum(map(len, lacking.values()))
        with result.working(), progress("tiles", total, "images") as advance, ThreadPoolExecutor() as threads:
            for shard, packed in lacking.items():
                images = threads.map(partial(read_tile, side_px=side_px), [paths[name] for name in packed])
                write_image_shard(shard, packed, images)
                advance(len(packed))
    return Material(tiles_key=result.key, rows=rows, shards=shards, mpp=None)
