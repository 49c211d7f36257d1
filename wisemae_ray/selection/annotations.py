"""The user's QuPath GeoJSON files, which confine a slide to areas or leave areas out."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from upath import UPath

from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.console import log, some
from wisemae_ray.errors import InputError, SlideError
from wisemae_ray.workspace.files import as_path, is_folder

_SUFFIXES = (".geojson", ".json")
_REMEDY = "In QuPath, export the annotations as GeoJSON, named after the slide."

Polygon = list[np.ndarray]  # The outline, then its holes: each (points, 2) level-0 x and y from the slide's origin.


@dataclass(frozen=True, kw_only=True)
class Areas:
    included: list[Polygon] | None  # None is the whole slide.
    excluded: list[Polygon]


def check_areas(settings: TileSettings, slide_ids: Iterable[str]) -> None:
    """Raise InputError, before any long work, if the folders of areas do not fit the slides."""
    wanted = set(slide_ids)
    for setting, folder in (("include_areas", settings.include_areas), ("exclude_areas", settings.exclude_areas)):
        if folder is None:
            continue
        if not is_folder(as_path(folder)):
            raise InputError(f"tiles.{setting}: {folder} is not a folder. Give a folder of ID.geojson files.")
        files = [file for file in as_path(folder).iterdir() if file.suffix in _SUFFIXES and file.name[0] != "."]
        missing = sorted(wanted - {file.stem for file in files})
        if len(missing) == len(wanted) or (missing and setting == "include_areas"):
            raise InputError(f"tiles.{setting}: {folder} has no ID.geojson for {some(missing)}. {_REMEDY}")
        if strays := sorted(file.name for file in files if file.stem not in wanted):
            log.warning("tiles.%s: %d files name no slide, and are not used: %s", setting, len(strays), some(strays))


def annotation_digest(settings: TileSettings, slide_id: str) -> str:
    """Hash the files that apply to a slide. Where none does, return the empty string."""
    files = {"in": _file(settings.include_areas, slide_id), "ex": _file(settings.exclude_areas, slide_id)}
    return "".join(role + hashlib.sha256(file.read_bytes()).hexdigest()[:16] for role, file in files.items() if file)


def read_areas(settings: TileSettings, slide_id: str) -> Areas:
    """Among included areas, those of a QuPath class that starts with Ignore are left out."""
    included: list[Polygon] | None = None
    excluded = []
    if settings.include_areas is not None:
        file = _file(settings.include_areas, slide_id)
        if file is None:
            raise SlideError(f"tiles.include_areas: {settings.include_areas} has no {slide_id}.geojson. {_REMEDY}")
        drawn = _read(file)
        included = [polygon for polygon, ignored in drawn if not ignored]
        excluded = [polygon for polygon, ignored in drawn if ignored]
        if not included:
            raise SlideError(f"{file}: there is no area to include; points and lines enclose none. {_REMEDY}")
    if file := _file(settings.exclude_areas, slide_id):
        excluded += [polygon for polygon, _ in _read(file)]
    return Areas(included=included, excluded=excluded)


def _file(folder: str | None, slide_id: str) -> UPath | None:
    if folder is None:
        return None
    return next((file for suffix in _SUFFIXES if (file := as_path(folder) / (slide_id + suffix)).exists()), None)


def _read(file: UPath) -> list[tuple[Polygon, bool]]:
    try:
        return list(_polygons(json.loads(file.read_bytes()), ignored=False))
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise SlideError(f"{file}: this is not valid GeoJSON ({type(error).__name__}: {error}). {_REMEDY}") from error


def _polygons(node: Any, ignored: bool) -> Iterator[tuple[Polygon, bool]]:
    """QuPath writes a feature collection, a bare list of features, or one feature."""
    if isinstance(node, list):
        for child in node:
            yield from _polygons(child, ignored)
        return
    match node["type"]:
        case "FeatureCollection":
            yield from _polygons(node["features"], ignored)
        case "GeometryCollection":
            yield from _polygons(node["geometries"], ignored)
        case "Feature":
            classification = (node.get("properties") or {}).get("classification")
            name = classification.get("name", "") if isinstance(classification, dict) else ""
            yield from _polygons(node["geometry"] or [], name.startswith("Ignore"))
        case "Polygon":
            yield _rings(node["coordinates"]), ignored
        case "MultiPolygon":
            yield from ((_rings(rings), ignored) for rings in node["coordinates"])
        case "Point" | "MultiPoint" | "LineString" | "MultiLineString":
            pass
        case unknown:
            raise ValueError(f"unknown type {unknown!r}")


def _rings(coordinates: Any) -> Polygon:
    rings = [np.array(ring, np.float64)[:, [0, 1]] for ring in coordinates]
    if not rings or not all((np.abs(ring) < 1e7).all() for ring in rings):
        raise ValueError("a polygon is empty, or its coordinates are not a slide's pixels")
    return rings
