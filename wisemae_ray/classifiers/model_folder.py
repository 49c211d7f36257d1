"""models/NAME/, which is for sharing: it holds no pickle, no path, and no slide or patient name.

classifier.json                the model, its target, and where each fold's features came from
fold0-seed0.safetensors ...    weights, standardisation and the spread of the training slides
training_files.json            salted hashes of the files that it and its encoders learnt from
encoder0/ ...                  timm folders, unless the encoder has a public name
"""

import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from upath import UPath

from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.cohort.seen import HASHES_FILE, Seen
from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.mil import MODEL_NAMES, levels_of
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.encoders.sources import CONFIG_FILE, WEIGHTS_FILE, folder_files, parse_spec, without_path
from wisemae_ray.errors import InputError
from wisemae_ray.targets.target import Target, restore_target
from wisemae_ray.workspace.file_sets import FeatureRecipe
from wisemae_ray.workspace.files import as_path, atomic_file, local_copy, read_json, write_json
from wisemae_ray.workspace.keys import FORMAT_VERSION, decisive, digest
from wisemae_ray.workspace.provenance import Provenance

DESCRIPTION_FILE = "classifier.json"


@dataclass(frozen=True)
class SavedFold:
    provenance: Provenance
    recipe: FeatureRecipe | None
    target: Target  # In the units of this fold's outputs.


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    folder: UPath
    name: str
    target: Target
    seeds: Sequence[int]
    in_areas: bool  # It was trained on drawn areas only.
    by_patient: bool  # A bag is all of a patient's slides.
    cutoff: float | None  # Chosen on validation patients.
    folds: Mapping[int, SavedFold]


def model_file_name(model: str, target: str, targets: Collection[str]) -> str:
    """Name a model's folder and its attention table, in a result that has these targets."""
    if len(targets) == 1:
        return model
    safe = {name: re.sub(r"[^A-Za-z0-9_]+", "-", name)[:60].strip("-") for name in targets}
    # Some file systems ignore letter case.
    is_distinct = safe[target] and [name.lower() for name in safe.values()].count(safe[target].lower()) == 1
    return "-".join(filter(None, [model, safe[target], "" if is_distinct else digest(target)]))


def weights_name(fold: int, seed: int) -> str:
    return f"fold{fold}-seed{seed}.safetensors"


def read_model_folder(location: str | None) -> ModelFolder:
    """A result of `mil` that has one model stands for that model."""
    if not location:
        raise InputError("`predict` needs a model. Add --model OUT/mil/KEY/models/NAME.")
    folder = as_path(location)
    if not (folder / DESCRIPTION_FILE).exists():
        inside = sorted(file.parent for file in folder.glob(f"models/*/{DESCRIPTION_FILE}"))
        if len(inside) > 1:
            raise InputError(f"{folder} has several models. Choose one: {', '.join(f'--model {at}' for at in inside)}.")
        if not inside:
            raise InputError(f"{folder} has no {DESCRIPTION_FILE}. Give a model folder: OUT/mil/KEY/models/NAME.")
        (folder,) = inside
    saved = read_json(folder / DESCRIPTION_FILE)
    try:
        if saved["format_version"] > FORMAT_VERSION or saved["model"] not in MODEL_NAMES:
            raise InputError(f"{folder} was written by a later wisemae_ray. Upgrade to open it.")
        target = restore_target(saved.get("target") or {"kind": "class", "classes": saved["classes"]})
        return ModelFolder(
            folder=folder,
            name=saved["model"],
            target=target,
            seeds=saved["seeds"],
            in_areas=saved["in_areas"],
            by_patient=saved.get("by_patient", False),
            cutoff=saved.get("cutoff"),
            folds={fold["fold"]: _read_fold(folder, fold, saved["feature_seed"], target) for fold in saved["folds"]},
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / DESCRIPTION_FILE} is damaged ({error!r}). Copy the model folder again.") from error


def _read_fold(folder: UPath, saved: Mapping[str, Any], seed: int, target: Target) -> SavedFold:
    encoder = str(folder / saved["encoder_folder"]) if saved["encoder_folder"] else saved["encoder_name"]
    recipe = encoder and FeatureRecipe(
        encoder=encoder, seed=seed, tiles=TileSettings(**saved["tiles"][0]), embed=EmbedSettings(**saved["embed"])
    )
    provenance = Provenance(**saved.get("provenance") or {"dim": saved["dim"]})
    return SavedFold(provenance, recipe or None, restore_target(saved["target"]) if "target" in saved else target)


def describe_model(
    folder: UPath, model: str, seeds: Sequence[int], folds: Mapping[int, BagSet], cutoff: float | None
) -> None:
    """Complete a folder that already holds the weights."""
    copies: dict[str, str] = {}
    described = []
    for fold, bags in sorted(folds.items()):
        recipes = [level.recipe for level in bags.levels[: levels_of(model)] if level.recipe]
        spec = recipes[0].encoder if recipes else None
        if spec and spec not in copies and parse_spec(spec)[0] in ("folder", "random"):
            copies[spec] = f"encoder{len(copies)}"
            _copy_encoder(spec, recipes[0].seed, folder / copies[spec])
        described.append(
            {
                "fold": fold,
                "target": bags.target.description(),
                "provenance": asdict(bags.provenance),
                "encoder_folder": copies.get(spec or ""),
                "encoder_name": None if spec in copies else spec and without_path(spec),
                "tiles": [decisive(recipe.tiles) for recipe in recipes],
                "embed": decisive(recipes[0].embed) if recipes else None,
            }
        )
    write_json(folder / HASHES_FILE, {salt: found for bags in folds.values() for salt, found in bags.seen.items()})
    description = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "target": bags.target.description(),
        "by_patient": bool(bags.slides),
        "cutoff": cutoff,
        "seeds": seeds,
    }
    made = {
        "feature_seed": recipes[0].seed if recipes else 0,
        "in_areas": bool(recipes and recipes[0].tiles.include_areas),
    }
    write_json(folder / DESCRIPTION_FILE, description | made | {"folds": described})


def _copy_encoder(spec: str, seed: int, target: UPath) -> None:
    kind, location = parse_spec(spec)
    if kind == "random":
        from wisemae_ray.encoders.backbone import load_backbone, save_backbone

        save_backbone(load_backbone(spec, seed), target)
        return
    files = folder_files(location)
    assert files.weights
    with local_copy(files.weights) as source, atomic_file(target / WEIGHTS_FILE) as partial:
        shutil.copyfile(source, partial)
    if (seen := Seen.of_encoder(as_path(files.spec))).hashes():
        seen.write_for_encoder(target)
    write_json(target / CONFIG_FILE, files.config)
