"""The pretraining loader alone: tiles a second for each core, beside torchvision transforms in a DataLoader."""

import resource
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
import torch

from benchmarks.figures import Figure, main
from benchmarks.tile_shards import TILE_PX, sample_jpegs, write_shards
from benchmarks.usual_mae import Tiles, usual_loader
from wisemae_ray.allocator import keep_freed_memory
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.pretraining.loader import Loader
from wisemae_ray.pretraining.method import build_method
from wisemae_ray.pretraining.shard_reader import ShardReader

BATCH = 64
ROUNDS = 3
EPOCHS = 2  # In a round, so that starting threads and workers is a small part of it.


def measure(device: str, quick: bool) -> list[Figure]:
    """Time each loader by processor time, which counts every thread and worker. No GPU takes part."""
    jpegs = sample_jpegs(64 if quick else 512)
    copies = 2 if quick else 12
    tiles, settings = EPOCHS * copies * len(jpegs), PretrainSettings(batch_size=BATCH)
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    keep_freed_memory()  # As in pretraining. The peer's workers inherit it.
    with tempfile.TemporaryDirectory() as scratch:
        reader = ShardReader(write_shards(Path(scratch), [jpegs] * copies))
        loader = Loader(reader, build_method(settings, TILE_PX, reader.tiles, seed=0), range(BATCH))
        ours, tuned, usual = best_rates(
            lambda: (batch.views[0] for batch in loader.batches(range(tiles // BATCH), 1, torch.device("cpu"))),
            lambda: usual_loader(Tiles(jpegs, tiles, TILE_PX, tuned=True), BATCH, workers=1),
            lambda: usual_loader(Tiles(jpegs, tiles // 4, TILE_PX, tuned=False), BATCH, workers=1),
        )

    note = "We read shards and draw masks too; the peer has its JPEGs in memory"
    common = {"name": "Loader alone", "unit": "tiles/s a core", "ours": ours, "goal": 2, "note": note}
    return [
        Figure(peer=usual, peer_name="Pillow and torchvision to normalised floats, as in MAE", **common),
        Figure(peer=tuned, peer_name="torchvision on uint8, as ours is", **common),
    ]


def best_rates(*loaders: Callable[[], Iterable[torch.Tensor]]) -> list[float]:
    """Return each one's best round, in tiles a second of processor time. They take turns, so noise hits all alike."""

    def rate(loader: Callable[[], Iterable[torch.Tensor]]) -> float:
        before = processor_seconds()
        return sum(map(len, loader())) / (processor_seconds() - before)

    rounds = [list(map(rate, loaders)) for _ in range(ROUNDS)]
    return [max(rates) for rates in zip(*rounds, strict=True)]


def processor_seconds() -> float:
    used = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in used)


if __name__ == "__main__":
    main(measure)
