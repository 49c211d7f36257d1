"""Make the guides' pictures: `WISEMAE_TEST_DATA=DIR python -m docs.tools.pictures [NAME]...`.

Plots are the report's own, of studies on HIPT's TCGA features. All tissue is drawn.
"""

import os
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

import wisemae_ray
from benchmarks.tcga import unpacked
from tests.drawn_slides import glass, tissue, write_slide
from tests.quality.spoiled import with_density

GUIDES = Path(__file__).parents[1] / "guides"


def biomarker(scratch: Path) -> None:
    msi = {"map": {"MSI-L": "MSS"}, "order": ["MSS", "MSI-H"]}
    result = wisemae_ray.run(_tcga("gut", "COAD", scratch), targets={"msi": msi})
    shutil.copy(result / "figures/test-roc-curves.svg", GUIDES / "biomarker.svg")


def survival(scratch: Path) -> None:
    outcome = {"time_column": "os_days", "event_column": "os_event", "covariates": ["age", "sex", "stage"]}
    result = wisemae_ray.run(_tcga("kidney", "KIRC", scratch), outcome)
    shutil.copy(result / "figures/test-kaplan-meier-curves-wise.svg", GUIDES / "survival.svg")


def other_tools(scratch: Path) -> None:
    data = Path(os.environ["WISEMAE_TEST_DATA"])
    result = wisemae_ray.run(
        features=unpacked(data / "tcga", "lung", scratch),
        labels=data / "labels/tcga_lung_subset.csv",
        split={"file": data / "labels/tcga_lung_splits_0.csv", "on_overlap": "drop"},
        mil={"models": ["wise", "clam_sb"]},
        out=scratch / "runs",
    )
    shutil.copy(result / "figures/test-roc-curves.svg", GUIDES / "other-tools.svg")


def quality(scratch: Path) -> None:
    (scratch / "slides").mkdir()
    for name, image in _spoiled_sections().items():
        write_slide(scratch / f"slides/{name}.tif", image, mpp=1.0)
    result = wisemae_ray.qc(slides=scratch / "slides", out=scratch / "runs")
    flags = pd.read_csv(result / "qc.csv").set_index("slide_id")["flags"].fillna("no flag")
    _side_by_side({f"{name}: {words}": result / f"previews/{name}.jpg" for name, words in flags.items()}, "quality.jpg")


def heatmap(scratch: Path) -> None:
    model, slide = wisemae_ray.demo(out=scratch), scratch / "synthetic/slides/synthetic-01.tif"
    result = wisemae_ray.predict(model=model, slides=slide, out=scratch)
    thumbnail = next(scratch.glob(f"tiles/*/thumbnails/{slide.stem}.jpg"))
    _side_by_side({"A drawn slide": thumbnail, "Its attention": result / f"{slide.stem}.png"}, "heatmap.jpg")


def _tcga(cohort: str, project: str, scratch: Path) -> dict[str, object]:
    data = Path(os.environ["WISEMAE_TEST_DATA"], "tcga")
    rows = pd.read_csv(data / f"{cohort}.csv", dtype=str)
    rows[rows["project"] == project].to_csv(scratch / "labels.csv", index=False)
    features = unpacked(data, cohort, scratch)
    return {"features": features, "labels": scratch / "labels.csv", "split.folds": 5, "out": scratch / "runs"}


def _spoiled_sections(side: int = 2240) -> dict[str, np.ndarray]:
    """One section at 1 micron per pixel: as it is, half out of focus, marked with a pen, and faded."""
    piece = cv2.resize(tissue(side * 2, side * 2), (side // 2, side // 2), interpolation=cv2.INTER_AREA)
    outline = cv2.ellipse(np.zeros((side, side), np.uint8), (side // 2, side // 2), (1000, 760), 25, 0, 360, 1, -1)
    good = np.where(outline[..., None], np.tile(piece, (2, 2, 1)), glass(side, side))
    blurred = np.hstack([cv2.GaussianBlur(good, (0, 0), 12)[:, : side // 2], good[:, side // 2 :]])
    marked = cv2.ellipse(good.copy(), (1200, 1150), (600, 500), 0, 30, 300, (20, 110, 70), 200)
    return {"S1": good, "S2": blurred, "S3": marked, "S4": with_density(good, 0.25)}


def _side_by_side(panels: Mapping[str, Path], name: str) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (title, path) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(Image.open(path))
        axes.set_title(textwrap.fill(title, 28), fontsize=10)
        axes.set_axis_off()
    figure.savefig(GUIDES / name, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    makers = {make.__name__: make for make in (biomarker, survival, other_tools, quality, heatmap)}
    for wanted in sys.argv[1:] or makers:
        with tempfile.TemporaryDirectory() as folder:
            makers[wanted](Path(folder))
