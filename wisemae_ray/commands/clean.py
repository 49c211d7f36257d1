"""`clean`: what each result takes on disk. It deletes only the results that it is told to."""

from collections import Counter

from rich.filesize import decimal
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.console import log, some
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import as_path, file_sizes, writing_to
from wisemae_ray.workspace.inventory import LAST_FILE, read_latest

# Splits are not among these: without them, a test patient could become a training patient.
_KINDS = (*LAST_FILE, "samples", "exports")
# These say that work is finished.
_VOUCHERS = ("metrics.csv", "results.csv", "manifest.csv", "model/config.json", "trials", "runs")


def clean_workspace(config: Config) -> str:
    out = as_path(config.out)
    sizes: Counter[str] = Counter()
    for kind in _KINDS:
        for name, size in file_sizes(out / kind).items():
            if "/" in name:
                sizes[f"{kind}/{name.partition('/')[0]}"] += size
    if not sizes:
        raise InputError(f"{out} holds no results. Give a workspace with --out.")

    doomed = [
        name.removeprefix(f"{out}/").removeprefix(f"{config.out.rstrip('/')}/").rstrip("/") for name in config.delete
    ]
    if unknown := [name for name in doomed if name not in sizes]:
        raise InputError(
            f"{out} has no result {some(unknown)}, so nothing was deleted. Name each as `wisemae clean` lists it."
        )
    for name in dict.fromkeys(doomed):
        _delete(out / name)
        log.info("Deleted %s (%s)", name, decimal(sizes.pop(name)))

    in_use = {f"{kind}/{key}" for kind, keys in read_latest(out).items() for key in keys}
    lines = [
        f"{decimal(size):>10}  {name}{'  (used by the last command)' if name in in_use else ''}"
        for name, size in sizes.most_common()
    ]
    return "\n".join([*lines, f"{decimal(sizes.total()):>10}  in all. Delete results with --delete KIND/KEY ..."])


def _delete(result: UPath) -> None:
    """Delete in an order in which a kill leaves nothing that passes for finished."""
    with writing_to(result):
        for path in [*(result / name for name in _VOUCHERS), result]:
            if path.exists():
                path.fs.rm(path.path, recursive=True)
