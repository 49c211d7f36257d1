"""A result of `tiles` as a Ray Dataset, for users' own code."""

from collections.abc import Iterable
from typing import Any

from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.runtime.cluster import connect
from wisemae_ray.workspace.files import is_local
from wisemae_ray.workspace.tile_sets import finished_shards


def shards_as_ray_dataset(folder: UPath, slide_ids: Iterable[str] | None) -> Any:
    shards = finished_shards(folder, slide_ids)
    connect(Config(out=str(folder.parent.parent)), wants_gpu=False)
    import ray.data

    return ray.data.read_parquet([shard.path for shard in shards], filesystem=None if is_local(folder) else folder.fs)
