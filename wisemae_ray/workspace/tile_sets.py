"""Where the shards of a result of `tiles` lie."""

from collections.abc import Iterable

from upath import UPath

from wisemae_ray.console import some
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import read_table


def shard_path(folder: UPath, slide_id: str) -> UPath:
    return folder / "shards" / f"{slide_id}.parquet"


def finished_shards(folder: UPath, slide_ids: Iterable[str] | None) -> list[UPath]:
    """Return the shards that a result's manifest vouches for, in its order."""
    if not (folder / "manifest.csv").exists() or folder.parent.name == "features":
        raise InputError(f"{folder} is no result of `tiles`. Give the folder OUT/tiles/KEY that it prints.")
    manifest = read_table(folder / "manifest.csv")
    wanted = set(manifest.slide_id if slide_ids is None else slide_ids)
    if unknown := sorted(wanted - set(manifest.slide_id)):
        raise InputError(f"{folder / 'manifest.csv'} has no slide {some(unknown)}. Check slide_ids.")
    return [shard_path(folder, name) for name in manifest.slide_id[manifest.status == "ok"] if name in wanted]
