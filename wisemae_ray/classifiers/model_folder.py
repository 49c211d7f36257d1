"""models/NAME/, which is for sharing: it holds no pickle, no path, and no slide or patient name.

classifier.json                the model, its classes, and each fold's encoder and geometry
fold0-seed0.safetensors ...    weights, standardisation and the spread of the training slides
encoder0/ ...                  timm folders, unless the encoder has a public name
"""

import shutil
from collections.abc import Mapping, Sequence

from upath import UPath

from wisemae_ray.encoders.sources import CONFIG_FILE, WEIGHTS_FILE, folder_files, parse_spec
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.files import atomic_file, local_copy, write_json
from wisemae_ray.workspace.keys import FORMAT_VERSION, decisive

DESCRIPTION_FILE = "classifier.json"


def weights_name(fold: int, seed: int) -> str:
    return f"fold{fold}-seed{seed}.safetensors"


def describe_model(
    folder: UPath,
    *,
    model: str,
    classes: Sequence[str],
    seeds: Sequence[int],
    dims: Mapping[int, int],
    features: Mapping[int, Sequence[FeatureSet]],
    seed: int,
) -> None:
    """Complete a folder that already holds the weights. `seed` is the one that the features were made with."""
    copies: dict[str, str] = {}
    folds = []
    for fold, levels in sorted(features.items()):
        spec, embed = levels[0].encoder, levels[0].embed
        if spec and spec not in copies and parse_spec(spec)[0] in ("folder", "random"):
            copies[spec] = f"encoder{len(copies)}"
            _copy_encoder(spec, seed, folder / copies[spec])
        folds.append(
            {
                "fold": fold,
                "dim": dims[fold],
                "encoder_folder": copies.get(spec or ""),
                "encoder_name": None if spec in copies else spec,
                "tiles": [decisive(level.tiles) for level in levels if level.tiles],
                "embed": decisive(embed) if embed else None,
            }
        )
    description = {"format_version": FORMAT_VERSION, "model": model, "classes": classes, "seeds": seeds}
    in_areas = any(levels[0].tiles and levels[0].tiles.include_areas for levels in features.values())
    write_json(folder / DESCRIPTION_FILE, description | {"feature_seed": seed, "in_areas": in_areas, "folds": folds})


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
    write_json(target / CONFIG_FILE, files.config)
