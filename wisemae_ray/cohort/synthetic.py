"""Drawn slides for the demo. They look a little like H&E, and say nothing about real tissue."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile

from wisemae_ray.workspace.files import as_path, atomic_file, write_table

SLIDES = 20
MPP = 0.25
WIDTH_PX, HEIGHT_PX = 2688, 1792
_MARGIN_PX = 512  # Slides are cut from one drawing of each tissue, at different offsets.
_GLASS = 243


def draw_cohort(folder: Path) -> tuple[Path, Path]:
    """Draw slides of loose stroma, half of them with a nest of crowded nuclei. Return their folder and label table."""
    slides, labels = folder / "slides", folder / "labels.csv"
    if labels.exists() and len(list(slides.glob("synthetic-*.tif"))) == SLIDES:
        return slides, labels
    rng = np.random.default_rng(0)
    stroma = _tissue(rng, cytoplasm=(232, 168, 200), nucleus=(104, 62, 140), spacing_px=92, radii_px=(15, 7))
    tumour = _tissue(rng, cytoplasm=(200, 138, 196), nucleus=(74, 40, 122), spacing_px=46, radii_px=(18, 14))
    rows = []
    for number in range(SLIDES):
        slide_id, label = f"synthetic-{number:02d}", ("normal", "tumour")[number % 2]
        left, top = rng.integers(_MARGIN_PX, size=2)
        window = np.s_[top : top + HEIGHT_PX, left : left + WIDTH_PX]
        outline = _blob(rng, centre=(0.5, 0.5), radius=0.42)
        image = np.full((HEIGHT_PX, WIDTH_PX, 3), _GLASS, np.uint8)
        cv2.copyTo(stroma[window], outline, image)
        if label == "tumour":
            nest = _blob(rng, centre=(rng.uniform(0.35, 0.65), rng.uniform(0.4, 0.6)), radius=0.27)
            cv2.copyTo(tumour[window], nest & outline, image)
        _write_slide(slides / f"{slide_id}.tif", image)
        rows.append((slide_id, f"patient-{number:02d}", f"site-{'ABC'[number % 3]}", label))
    write_table(as_path(labels), pd.DataFrame(rows, columns=["slide_id", "patient", "site", "label"]))
    return slides, labels


def _tissue(
    rng: np.random.Generator,
    *,
    cytoplasm: tuple[int, int, int],
    nucleus: tuple[int, int, int],
    spacing_px: int,
    radii_px: tuple[int, int],
) -> np.ndarray:
    width, height = WIDTH_PX + _MARGIN_PX, HEIGHT_PX + _MARGIN_PX
    small = (width // 4, height // 4)
    fibres = (
        _noise(rng, small, (24, 3)) * 0.16 + _noise(rng, small, (60, 60)) * 0.14 + _noise(rng, small, (1, 1)) * 0.05
    )
    stained = 255 - (255 - np.array(cytoplasm, np.float32)) * (1 + fibres[..., None]).clip(0.1)
    image = cv2.resize(stained.clip(0, 255).astype(np.uint8), (width, height))
    for y in range(0, height, spacing_px):
        for x in range(0, width, spacing_px):
            centre = (np.array([x, y]) + rng.integers(spacing_px * 3 // 4, size=2)).tolist()
            radii = (np.array(radii_px) * rng.uniform(0.7, 1.2)).astype(int).tolist()
            colour = (np.array(nucleus) * rng.uniform(0.8, 1.3)).tolist()
            cv2.ellipse(image, centre, radii, rng.normal(0, 30), 0, 360, colour, cv2.FILLED)
    return cv2.blur(image, (3, 3))


def _noise(rng: np.random.Generator, size: tuple[int, int], grain: tuple[int, int]) -> np.ndarray:
    coarse = rng.standard_normal((size[1] // grain[1] + 2, size[0] // grain[0] + 2), dtype=np.float32)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)


def _blob(rng: np.random.Generator, *, centre: tuple[float, float], radius: float) -> np.ndarray:
    """Return a wavy oval's mask. Its centre and radius are shares of the slide's sides."""
    angles = np.linspace(0, 2 * np.pi, 240)
    reach = radius * (1 + sum(0.14 / wave * np.sin(wave * angles + rng.uniform(0, 2 * np.pi)) for wave in (2, 3, 5, 9)))
    outline = (np.column_stack([np.cos(angles), np.sin(angles)]) * np.reshape(reach, (-1, 1)) + centre) * (
        WIDTH_PX,
        HEIGHT_PX,
    )
    return cv2.fillPoly(np.zeros((HEIGHT_PX, WIDTH_PX), np.uint8), [outline.astype(np.int32)], (1,))


def _write_slide(path: Path, image: np.ndarray) -> None:
    with atomic_file(as_path(path)) as partial, tifffile.TiffWriter(partial) as writer:
        for factor in (1, 4):
            level = cv2.resize(image, (WIDTH_PX // factor, HEIGHT_PX // factor), interpolation=cv2.INTER_AREA)
            writer.write(
                level,
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                resolution=(1e4 / (MPP * factor),) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(factor > 1),
                metadata=None,
            )
