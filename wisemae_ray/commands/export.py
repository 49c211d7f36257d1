"""`export`: features, labels and splits for CLAM; selections and energies for QuPath."""

from collections.abc import Callable, Container, Mapping
from functools import partial

import pandas as pd
from upath import UPath

from wisemae_ray.config.root import Config
from wisemae_ray.console import log, progress, some
from wisemae_ray.errors import InputError
from wisemae_ray.reporting.exports import clam_tensor, write_clam_bag, write_clam_tables, write_qupath_regions
from wisemae_ray.stages.leakage import copy_slides_behind
from wisemae_ray.stages.pipeline import prepare_features, prepare_tiles
from wisemae_ray.stages.study import Study
from wisemae_ray.stages.tiles import tiles_result
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.features import empty_bags
from wisemae_ray.workspace.files import as_path, file_sizes, read_json, read_table
from wisemae_ray.workspace.inventory import Entry, Inventory, take_inventory
from wisemae_ray.workspace.keys import Result, digest

ALGORITHM_VERSION = 1
_REPEAT = "Give export the settings of the run, with --slides or --features."


def export_study(study: Study) -> UPath:
    """Export what the settings describe, first doing the work that is lacking."""
    if _tool(study.config) == "qupath":
        if not study.sources:
            raise InputError("An export for QuPath needs slides. Give --slides, and neither features nor tile_folder.")
        prepare_tiles(study, study.sources, for_pretraining=False)
        return _to_qupath(study.out, tiles_result(study.config).folder, study.sources)
    if study.config.tile_folder:
        raise InputError("An export for CLAM needs --slides or --features, not --tile_folder.")
    prepare_features([study])
    if study.error:
        raise study.error
    if study.cohort.classes:
        study.keep_splits()  # Models will be trained on them elsewhere.
    return _to_clam(study.out, {fold: levels[0] for fold, levels in study.features.items()}, study.labelled_splits())


def export_workspace(config: Config) -> UPath:
    """Export the latest results in the workspace."""
    tool, inventory = _tool(config), take_inventory(as_path(config.out))
    if tool == "qupath":
        return _to_qupath(inventory.out, _newest(inventory, "tiles").folder)
    judged = next((entry for entry in inventory.of("mil") if entry.is_finished), None)
    latest = [entry for entry in inventory.of("features") if entry.is_latest]
    if judged and (judged.is_latest or not latest):
        keys = read_json(judged.folder / "features.json")
        features = {int(fold): _feature_set(inventory.out / "features" / key) for fold, key in keys.items()}
        return _to_clam(inventory.out, features, read_table(judged.folder / "splits.csv"))
    bags, cohort = _feature_set(_newest(inventory, "features").folder), inventory.cohort()
    if len(latest) != 1 or cohort is None:
        raise InputError(f"It is unclear which features of {inventory.out} are meant. {_REPEAT}")
    splits = cohort[cohort["slide_id"].isin(bags.files.keys())].dropna(subset=["label", "split"]).assign(fold=0)
    return _to_clam(inventory.out, {0: bags}, splits)


def _tool(config: Config) -> str:
    if config.to is None:
        raise InputError("Say which tool to export for: --to clam or --to qupath.")
    return config.to


def _newest(inventory: Inventory, kind: str) -> Entry:
    for entry in inventory.of(kind):
        if entry.is_finished:
            return entry
    raise InputError(f"{inventory.out} holds no finished {kind}. Add --slides, and export makes them first.")


def _fingerprints(folder: UPath) -> dict[str, str]:
    if not (folder / "manifest.csv").exists():
        raise InputError(f"{folder} is not in the workspace. {_REPEAT}")
    manifest = read_table(folder / "manifest.csv").query("status == 'ok'")
    return dict(zip(manifest["slide_id"], manifest["fingerprint"], strict=True))


def _feature_set(folder: UPath) -> FeatureSet:
    fingerprints = _fingerprints(folder)
    files = {slide_id: folder / f"{slide_id}.h5" for slide_id in fingerprints}
    return FeatureSet(key=folder.name, files=files, fingerprints=fingerprints, encoder=None, tiles=None, embed=None)


def _to_qupath(out: UPath, tiles: UPath, only: Container[str] | None = None) -> UPath:
    """A result of `tiles` also holds the slides of earlier cohorts."""
    fingerprints = {name: mark for name, mark in _fingerprints(tiles).items() if only is None or name in only}
    result = Result(
        out, "exports", "qupath", {"version": ALGORITHM_VERSION, "tiles": tiles.name, "slides": digest(fingerprints)}
    )
    writers = {}
    for slide_id in fingerprints:
        path = result.folder / f"{slide_id}.geojson"
        writers[path] = partial(write_qupath_regions, path, tiles / "regions" / f"{slide_id}.parquet")
    _write_lacking(result, writers)
    return result.folder


def _to_clam(out: UPath, features: Mapping[int, FeatureSet], splits: pd.DataFrame) -> UPath:
    # Labels are left out of the key, so that correcting one does not copy every bag again.
    bags = [[found.key, digest(found.fingerprints)] for _, found in sorted(features.items())]
    result = Result(out, "exports", "clam", {"version": ALGORITHM_VERSION, "features": bags})
    by_fold = len({found.key for found in features.values()}) > 1
    writers: dict[UPath, Callable[[], None]] = {}
    for fold, found in features.items():
        folder = result.folder / f"fold_{fold}" if by_fold else result.folder
        writers |= {
            clam_tensor(folder, name): partial(write_clam_bag, folder, name, path) for name, path in found.files.items()
        }
        if found.files:
            copy_slides_behind(next(iter(found.files.values())).parent, [folder / "h5_files", folder / "pt_files"])
    _write_lacking(result, writers)
    # CLAM cannot train on an empty bag. Only files that the user brought can be empty.
    supplied = next((found.files for found in features.values() if found.key == "supplied"), {})
    if empty := empty_bags(supplied):
        log.warning("%d slides have no tiles, and are left out of the tables: %s", len(empty), some(empty))
        splits = splits[~splits["slide_id"].isin(empty)]
    write_clam_tables(result.folder, splits)
    if splits.empty:
        log.warning("No slide has a label, so labels.csv is empty and there are no splits. Add --slides and --labels.")
    if by_fold:
        log.info("Each fold has its own encoder: use splits_K.csv only with the features in fold_K.")
    return result.folder


def _write_lacking(result: Result, writers: Mapping[UPath, Callable[[], None]]) -> None:
    written = {result.folder / name for name in file_sizes(result.folder)}
    lacking = [write for path, write in writers.items() if path not in written]
    if lacking:
        with result.working(), progress("Exporting", len(lacking), "slides") as advance:
            for write in lacking:
                write()
                advance()
