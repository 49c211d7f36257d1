"""Load models/NAME/ and predict with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from upath import UPath

from wisemae_ray.classifiers.classifier import BagClassifier
from wisemae_ray.classifiers.model_folder import DESCRIPTION_FILE, weights_name
from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.mil import MODEL_NAMES
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.features import Features
from wisemae_ray.workspace.files import read_json
from wisemae_ray.workspace.keys import FORMAT_VERSION
from wisemae_ray.workspace.tensors import read_tensors


@dataclass(frozen=True, kw_only=True)
class Verdict:
    probabilities: np.ndarray  # (classes,)
    attention: np.ndarray  # (tiles,) of the finest level, summing to 1.
    distance: float  # Of the slide's mean feature from the training slides'. Theirs are all below 1.

    @property
    def is_unfamiliar(self) -> bool:
        return self.distance > 1


@dataclass(frozen=True, kw_only=True)
class SavedFold:
    """One fold's seeds, and how their features were made. That is unknown for features that the user brought."""

    encoder: str | None  # What `load_encoder` takes.
    encoder_seed: int
    tiles: list[TileSettings]  # Finest level first.
    embed: EmbedSettings | None
    dim: int
    members: list[BagClassifier]

    def predict(self, levels: Sequence[Features]) -> Verdict:
        """Return the mean over seeds for one slide's features, given finest level first."""
        first = self.members[0]
        if len(levels) < len(first.scalers) or not len(levels[0].values):
            raise InputError(f"This model needs a bag with tiles, at {len(first.scalers)} magnification(s).")
        if (dim := levels[0].values.shape[1]) != self.dim:
            raise InputError(
                f"This model takes {self.dim} features a tile, not {dim}. Use the encoder it was trained with."
            )
        bag = first.prepare(levels)  # Seeds share their training slides, and so their scaling.
        probabilities, attention = zip(*(member.predict(bag) for member in self.members), strict=True)
        return Verdict(
            probabilities=np.mean(probabilities, axis=0),
            attention=np.mean(attention, axis=0),
            distance=first.scalers[0].distance(bag.features),
        )


@dataclass(frozen=True, kw_only=True)
class Classifier:
    name: str
    classes: list[str]
    in_areas: bool  # It was trained on drawn areas only.
    folds: list[SavedFold]


def load_classifier(folder: UPath, device: str = "cpu") -> Classifier:
    if not (folder / DESCRIPTION_FILE).exists():
        raise InputError(f"{folder} has no {DESCRIPTION_FILE}. Give a model folder: OUT/mil/KEY/models/NAME.")
    description = read_json(folder / DESCRIPTION_FILE)
    try:
        if description["format_version"] > FORMAT_VERSION or description["model"] not in MODEL_NAMES:
            raise InputError(f"{folder} was written by a later wisemae_ray. Upgrade to open it.")
        folds = [_load_fold(folder, description, fold, device) for fold in description["folds"]]
        name, classes, in_areas = description["model"], description["classes"], description["in_areas"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / DESCRIPTION_FILE} is damaged ({error!r}). Copy the model folder again.") from error
    return Classifier(name=name, classes=classes, in_areas=in_areas, folds=folds)


def _load_fold(folder: UPath, description: dict[str, Any], fold: dict[str, Any], device: str) -> SavedFold:
    members = []
    for seed in description["seeds"]:
        member = BagClassifier(description["model"], fold["dim"], len(description["classes"]))
        path = folder / weights_name(fold["fold"], seed)
        try:
            member.load_state_dict(read_tensors(path))
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{path} is missing or damaged. Copy the whole model folder again, "
                "or delete the result that holds it and train again."
            ) from error
        members.append(member.to(device))
    return SavedFold(
        encoder=str(folder / fold["encoder_folder"]) if fold["encoder_folder"] else fold["encoder_name"],
        encoder_seed=description["feature_seed"],
        tiles=[TileSettings(**level) for level in fold["tiles"]],
        embed=EmbedSettings(**fold["embed"]) if fold["embed"] else None,
        dim=fold["dim"],
        members=members,
    )
