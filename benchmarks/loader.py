"""The pretraining loader alone: tiles a second for each core, beside torchvision transforms in a DataLoader."""

import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import torch

from benchmarks.figures import Figure, main
from benchmarks.tile_shards import TILE_PX, sample_jpegs, write_shards
from benchmarks.usual_mae import Tiles, usual_loader
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.pretraining.allocator import keep_freed_memory
from wisemae_ray.pretraining.loader import Loader
from wisemae_ray.pretraining.shard_reader import ShardReader

BATCH = 64
ROUNDS = 3


def measure(device: str, quick: bool) -> list[Figure]:
    """Time an epoch of each loader by processor time, which counts every thread and worker. No GPU takes part."""
    jpegs = sample_jpegs(64 if quick else 512)
    copies = 2 if quick else 12
    tiles, settings = copies * len(jpegs), PretrainSettings(batch_size=BATCH)
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    keep_freed_memory()  # As in pretraining. The peer's workers inherit it.
    with tempfile.TemporaryDirectory() as scratch:
        reader = ShardReader(write_shards(Path(scratch), [jpegs] * copies))
        loader = Loader(reader, settings, TILE_PX, seed=0, places=range(BATCH))
        ours = rate(lambda: sum(len(b.pixels) for b in loader.batches(range(tiles // BATCH), 1, torch.device("cpu"))))

    def peer(tuned: bool) -> float:
        return rate(lambda: sum(map(len, usual_loader(Tiles(jpegs, tiles, TILE_PX, tuned), BATCH, workers=1))))

    note = "We read shards and draw masks too; the peer has its JPEGs in memory"
    common = {"name": "Loader alone", "unit": "tiles/s a core", "ours": ours, "goal": 2, "note": note}
    return [
        Figure(peer=peer(tuned=False), peer_name="Pillow and torchvision to normalised floats, as in MAE", **common),
        Figure(peer=peer(tuned=True), peer_name="torchvision on uint8, as ours is", **common),
    ]


def rate(epoch: Callable[[], int]) -> float:
    """Return the best of a few rounds, in tiles for each second of processor time."""
    rates = []
    for _ in range(ROUNDS):
        before = processor_seconds()
        rates.append(epoch() / (processor_seconds() - before))
    return max(rates)


def processor_seconds() -> float:
    used = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in used)


if __name__ == "__main__":
    main(measure)
