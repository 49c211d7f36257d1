"""From a table of splits and their feature files to what the trainings read."""

from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from wisemae_ray.classifiers.job import Fold, Slide
from wisemae_ray.classifiers.node_cache import FeatureFile
from wisemae_ray.console import some
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.features import read_shape


class Shapes(dict[FeatureFile, tuple[int, int]]):
    """Each file's (tiles, dim), read when first asked for. Folds and variants share their files."""

    def __missing__(self, file: FeatureFile) -> tuple[int, int]:
        return self.setdefault(file, read_shape(file.path))


def build_fold(rows: pd.DataFrame, levels: Sequence[FeatureSet], classes: Sequence[str], shapes: Shapes) -> Fold:
    """Return one fold's slides in the order of `rows`, less those with an empty bag."""
    parts: dict[str, list[Slide]] = {"train": [], "val": [], "test": []}
    widths: dict[str, int] = {}
    for slide_id, label, split in zip(rows["slide_id"], rows["label"], rows["split"], strict=True):
        files = tuple(_file_with_tiles(level, slide_id, shapes) for level in levels)
        if files[0]:
            widths |= {str(file.path): shapes[file][1] for file in files if file}
            slide = Slide(slide_id=slide_id, label=classes.index(label), tiles=shapes[files[0]][0], files=files)
            parts[split].append(slide)
    return Fold(
        dim=_common_width(widths),
        classes=len(classes),
        train=tuple(parts["train"]),
        val=tuple(parts["val"]),
        test=tuple(parts["test"]),
    )


def _file_with_tiles(level: FeatureSet, slide_id: str, shapes: Shapes) -> FeatureFile | None:
    if slide_id not in level.files:
        return None
    file = FeatureFile(level.files[slide_id], level.fingerprints[slide_id])
    return file if shapes[file][0] else None


def _common_width(widths: Mapping[str, int]) -> int:
    if not widths:
        raise InputError("Every feature file is empty. Check that tissue was found when the features were extracted.")
    usual = Counter(widths.values()).most_common(1)[0][0]
    if odd := [f"{path} ({width})" for path, width in widths.items() if width != usual]:
        raise InputError(
            f"Most files have {usual} features a tile, but not {some(odd, 3)}. Give the features of one encoder."
        )
    return usual
