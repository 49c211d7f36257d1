"""Embedding whole slides, beside OpenSlide + DataLoader + timm with the same weights on the same tiles.

The peer is handed the tiles' places, has its workers running, and writes nothing. We open each slide, find its
tissue and write its file. Reading alone is timed in benchmarks/tiles.py.
"""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, main
from benchmarks.tiles import CORES, SETTINGS, make_slide
from benchmarks.untrained import write_untrained
from benchmarks.usual_embedding import embed_as_usual
from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.encoders.embedding import embed_slide
from wisemae_ray.encoders.loading import load_encoder
from wisemae_ray.slides.survey import SlideSource
from wisemae_ray.workspace.features import read_features
from wisemae_ray.workspace.files import as_path

MODELS = {"ViT-B": PretrainSettings(), "small ViT": PretrainSettings(model="tiny", depth=3, width=96)}
PEERS = {
    "OpenSlide + DataLoader + timm": {"tuned": False},
    "the same, hand-tuned": {"tuned": True},
    "the same, hand-tuned and compiled": {"tuned": True, "compiled": True},
}


def measure(device: str, quick: bool) -> list[Figure]:
    """Time `embed` on JPEG slides."""
    both = ("generic", "aperio-jpeg")
    work = [("ViT-B", both, 36_003)] if device == "cuda" else [("ViT-B", both[1:], 4_099), ("small ViT", both, 13_003)]
    figures = []
    with tempfile.TemporaryDirectory() as scratch:
        for model, layouts, side_px in [("small ViT", both, 4_099)] if quick else work:
            slides = [make_slide(Path(scratch), layout, side_px, short_period=True) for layout in layouts]
            figures += compare(model, slides, Path(scratch), device)
    return figures


def compare(model: str, slides: Sequence[SlideSource], folder: Path, device: str) -> list[Figure]:
    spec, out = write_untrained(MODELS[model], folder / "encoder"), as_path(folder)
    start = time.perf_counter()
    encoder = load_encoder(spec, 0, device)
    loading_s = time.perf_counter() - start

    few = replace(SETTINGS, score_mpp=4.0, max_per_slide=16)
    embed_slide(slides[0], encoder, few, EmbedSettings(bag="selected"), out, seed=0, threads=CORES)  # Warms up.
    start = time.perf_counter()
    for source in slides:
        embed_slide(source, encoder, SETTINGS, EmbedSettings(), out, seed=0, threads=CORES)
    took = time.perf_counter() - start

    bags = {str(source.path): read_features(out / f"{source.slide_id}.h5") for source in slides}
    places = [(path, x, y) for path, bag in bags.items() for x, y in bag.coords.tolist()]
    ours = np.concatenate([bag.values for bag in bags.values()])
    figures = []
    for peer, options in list(PEERS.items())[: 3 if device == "cuda" else 2]:
        theirs, peer_took = embed_as_usual(spec, places, device, CORES, **options)
        gap = np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))
        figures.append(
            Figure(
                name=f"embed, {model}",
                unit="tiles/s",
                ours=len(places) / took,
                peer=len(places) / peer_took,
                peer_name=peer,
                goal=None if "compiled" in options else 2 if device == "cuda" else 1,
                note=f"{len(places):,} tiles, {CORES} cores; features differ by a median {gap:.2%}",
            )
        )
    return [*figures, Figure(name=f"embed, {model}, loading the encoder", unit="s", ours=loading_s)]


if __name__ == "__main__":
    main(measure)
