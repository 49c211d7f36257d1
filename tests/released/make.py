"""Store a small workspace in this release's format: `python -m tests.released.make`. Run it once for each release."""

import io
import json
import os
import re
import tarfile
import tempfile
from pathlib import Path

import cv2
import tifffile

import wisemae_ray
from tests.drawn_slides import glass, tissue
from wisemae_ray.pretraining.checkpoints import CheckpointWriter, load_latest
from wisemae_ray.workspace.files import as_path, read_json, read_table, write_json, write_table

SETTINGS = """\
slides: slides
labels: labels.csv
device: cpu
tiles: {mpp: 2, score_mpp: 4, size: 32, keep: 0.5, max_per_slide: 4}
pretrain: {model: tiny, depth: 1, width: 32, decoder_depth: 1, decoder_width: 32, batch_size: 8, max_steps: 4}
embed: {precision: float32}
mil: {models: [wise, mean], seeds: 1, epochs: 10, lr: 1e-2}
finetune: {epochs: 1, batch_size: 8, tiles_per_slide: 2, bag_size: 2, augment: flips}
sweep: {grid: {mil.lr: [1e-2, 1e-3]}}
"""
SLIDES = 6


def draw_slides():
    Path("slides").mkdir()
    rows = ["slide_id,patient,label"]
    for number in range(SLIDES):
        label = ("pale", "dark")[number % 2]
        image = glass(192, 256)
        drawn = cv2.resize(tissue(512, 768, seed=number), (192, 128), interpolation=cv2.INTER_AREA)
        image[64:, 64:] = drawn * (0.8 if label == "dark" else 1)
        tifffile.imwrite(
            f"slides/0{number}.tif",
            image,
            tile=(64, 64),
            compression="jpeg",
            compressionargs={"level": 50},
            resolution=(5000, 5000),
            resolutionunit="CENTIMETER",
        )
        rows.append(f"0{number},patient-{number},{label}")
    Path("labels.csv").write_text("\n".join(rows) + "\n")


def run_every_stage():
    Path("settings.yaml").write_text(SETTINGS)
    for command in ("sweep", "probe", "finetune"):
        getattr(wisemae_ray, command)("settings.yaml")
    result = wisemae_ray.mil("settings.yaml")
    wisemae_ray.predict("settings.yaml", model=result / "models/wise", slides="slides/00.tif", labels=None)
    wisemae_ray.shutdown()


def empty_the_optimiser():
    """Adam's moments would double the archive. As zeros they keep their names and shapes, and take no room."""
    (encoder,) = as_path("runs/encoders").glob("*/checkpoints")
    state = {name: value.zero_() if "exp_avg" in name else value for name, value in load_latest(encoder.parent).items()}
    with CheckpointWriter(encoder.parent, resumed_step=0) as writer:
        writer.save(wisemae_ray.load_config("settings.yaml").pretrain.max_steps, state, final=True)


def shrink_the_plots():
    for path in Path("runs").rglob("*.png"):
        cv2.imwrite(path, cv2.resize(cv2.imread(path), (32, 32), interpolation=cv2.INTER_AREA))


def hide_this_folder():
    """Make it look as if made in /study. The product writes these files again, since they have checksums."""
    for path in as_path("runs").rglob("*"):
        if path.suffix in (".csv", ".json") and os.getcwd() in path.read_text():
            if path.suffix == ".csv":
                write_table(path, read_table(path).replace(re.escape(os.getcwd()), "/study", regex=True))
            else:
                write_json(path, json.loads(json.dumps(read_json(path)).replace(os.getcwd(), "/study")))


def pack(archive):
    """Store no owners and no times. TensorBoard's files are left out, since they are named after the host."""
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and "tensorboard" not in path.parts:
                content = path.read_bytes()
                assert os.getcwdb() not in content, path
                entry = tarfile.TarInfo(str(path))
                entry.size = len(content)
                packed.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{wisemae_ray.__version__}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        draw_slides()
        run_every_stage()
        empty_the_optimiser()
        shrink_the_plots()
        hide_this_folder()
        pack(archive)
    print(f"{archive}: {archive.stat().st_size:,} bytes")
