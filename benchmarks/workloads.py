"""Inputs for timing whole commands, each growing along one axis, and the commands that they suit."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from tests.classifiers.planted import grid, write_bag
from tests.drawn_slides import tissue, write_repeated_slide, write_slide

# So small that the time is what surrounds the models, whose own rates the other benchmarks give.
SMALL_MODELS = {
    "pretrain.model": "tiny",
    "pretrain.depth": "1",
    "pretrain.width": "32",
    "pretrain.decoder_depth": "1",
    "pretrain.decoder_width": "32",
    "pretrain.batch_size": "32",
    "pretrain.max_steps": "50",
    "mil.epochs": "3",
    "mil.seeds": "2",
    "finetune.epochs": "1",
    "finetune.batch_size": "64",
    "finetune.augment": "flips",
    "finetune.tiles_per_slide": "16",
}
_SWEEP = 'sweep --sweep.grid {"mil.lr":[1e-3,1e-4]}'


@dataclass(frozen=True, kw_only=True)
class Workload:
    unit: str
    sizes: tuple[int, int, int]  # Tiny, usual, and ten times usual.
    make: Callable[[Path, int], dict[str, str]]  # Writes the inputs, and returns the settings that name them.
    # In order, each using what those before it made. MODEL stands for the latest result of `mil`.
    commands: tuple[str, ...]


def _labels(folder: Path, count: int) -> str:
    rows = "".join(f"s{number},p{number},{'ab'[number % 2]}\n" for number in range(count))
    (folder / "labels.csv").write_text("slide_id,patient,label\n" + rows)
    return str(folder / "labels.csv")


def _numbered_copies(originals: list[bytes], count: int, name: Callable[[int], Path]) -> None:
    """Bytes after the end keep the copies from being taken for one file."""
    for number in range(count):
        name(number).parent.mkdir(parents=True, exist_ok=True)
        name(number).write_bytes(originals[number % len(originals)] + number.to_bytes(8))


def many_slides(folder: Path, count: int) -> dict[str, str]:
    drawn = [write_slide(folder / "drawn.tif", tissue(1795, 2691, seed)).read_bytes() for seed in range(6)]
    _numbered_copies(drawn, count, lambda number: folder / "slides" / f"s{number}.tif")
    return {"slides": str(folder / "slides"), "labels": _labels(folder, count)}


def one_large_slide(folder: Path, megapixels: int) -> dict[str, str]:
    """One slide that is tissue all over, among enough small ones to train on."""
    settings = many_slides(folder, 12)
    write_repeated_slide(folder / "slides/s0.tif", tissue(4096, 4096, 7), "generic", round(1000 * megapixels**0.5))
    return settings


def tile_images(folder: Path, count: int) -> dict[str, str]:
    drawn = [cv2.imencode(".jpg", tissue(224, 224, seed))[1].tobytes() for seed in range(64)]
    _numbered_copies(drawn, count, lambda number: folder / "images" / "ab"[number % 2] / f"{number}.jpg")
    return {"tile_folder": str(folder / "images")}


def large_bags(folder: Path, tiles: int) -> dict[str, str]:
    values = np.random.default_rng(0).standard_normal((tiles, 384), np.float32)
    for number in range(12):
        write_bag(folder / "features" / f"s{number}.h5", values + number / 100, grid(tiles, columns=500))
    return {"features": str(folder / "features"), "labels": _labels(folder, 12)}


_ON_SLIDES = (
    *("inspect", "tiles", "pretrain", "embed", "mil", "report", "run", "probe", "finetune", _SWEEP),
    *("predict --model MODEL", "export --to clam", "export --to qupath", "clean"),
)
WORKLOADS = {
    "slides": Workload(unit="slides", sizes=(12, 100, 1000), make=many_slides, commands=_ON_SLIDES),
    "slide-size": Workload(unit="megapixels", sizes=(30, 1000, 10_000), make=one_large_slide, commands=_ON_SLIDES),
    "tiles": Workload(
        unit="images",
        sizes=(200, 5000, 50_000),
        make=tile_images,
        commands=("inspect", "pretrain", "probe", "finetune", "report"),
    ),
    "bag-size": Workload(
        unit="tiles a bag",
        sizes=(200, 20_000, 200_000),
        make=large_bags,
        commands=("inspect", "mil", "report", "probe", "predict --model MODEL", "export --to clam"),
    ),
}
