import os
import threading
import tracemalloc
from collections import Counter

import fsspec.config
import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import simplejpeg
import torch
from torch.utils.data import DataLoader
from upath import UPath

from benchmarks.tile_shards import sample_jpegs, write_shards
from tests.pretraining.helpers import CPU, PX, drawn_shards, tiny
from tests.servers import flaky_proxy
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.loader import Loader
from wisemae_ray.pretraining.method import build_method
from wisemae_ray.pretraining.order import TileOrder
from wisemae_ray.pretraining.shard_reader import ShardReader
from wisemae_ray.pretraining.tile_dataset import TileDataset
from wisemae_ray.workspace.files import as_path


def load(reader, settings, steps, share=None, threads=1, px=PX):
    return Loader(reader, build_method(settings, px, reader.tiles, 0), share or range(settings.batch_size)).batches(
        steps, threads, CPU
    )


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_has_every_tile_once_less_the_part_batch(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 33, random.integers(1, 60))
    batch = int(random.integers(1, min(sizes.sum(), 100) + 1))
    order = TileOrder(sizes, batch, seed)
    steps = sizes.sum() // batch

    for epoch in (1, 0):
        seen = np.concatenate([order.tiles(epoch * steps + step) for step in range(steps)])

        assert len(seen) == len(set(seen.tolist()) & set(range(sizes.sum()))) == steps * batch


def test_batches_of_ten_million_tiles_mix_most_of_a_thousand_slides_anew_each_epoch():
    order = TileOrder(np.full(313_000, 32), 1024, seed=0)

    first, next_epoch = order.tiles(5), order.tiles(order.steps_per_epoch + 5)

    assert len(np.unique(first // (313 * 32))) > 600
    assert len(np.intersect1d(first, next_epoch)) < 5


def test_the_reader_gives_the_bytes_that_pyarrow_gives(tmp_path):
    random = np.random.default_rng(0)
    sizes = [[1], random.integers(0, 300, 700), [], [100_000] * 33]
    paths = write_shards(tmp_path, [[random.bytes(size) for size in slide] for slide in sizes])
    reader = ShardReader(paths)

    images = [bytes(image) for group in range(len(reader.group_sizes)) for image in reader.read(group)]

    assert images == [image for path in paths for image in pq.read_table(str(path))["image"].to_pylist()]


def test_a_batch_holds_the_pixels_of_the_tiles_that_it_names(tmp_path):
    flat = [simplejpeg.encode_jpeg(np.full((PX, PX, 3), (2 * n, 30, 220), np.uint8), 100) for n in range(100)]
    reader = ShardReader(write_shards(tmp_path, [flat[:3], flat[3:80], flat[80:]]))

    for batch in load(reader, tiny(objective="contrastive"), range(10)):
        expected = torch.tensor([(2 * n, 30, 220) for n in batch.tiles])
        assert (batch.views[0] - expected[:, None, None, None]).abs().max() <= 1
        assert not torch.equal(batch.masks[:, 0], batch.masks[:, 1])


def test_a_batch_depends_on_neither_workers_nor_threads_nor_the_first_step(shards):
    reader, settings = ShardReader(shards), tiny(objective="contrastive", stain_jitter=0.1, batch_size=40)

    whole = list(load(reader, settings, range(5)))[3]
    shares = [next(load(reader, settings, range(3, 5), share, threads=3)) for share in (range(3), range(3, 40))]

    assert torch.equal(torch.cat([share.views[0] for share in shares]), whole.views[0])
    assert torch.equal(torch.cat([share.masks for share in shares]), whole.masks)


def test_a_worker_reads_its_own_row_groups_once_and_lets_them_go(tmp_path, monkeypatch):
    jpeg = simplejpeg.encode_jpeg(np.zeros((32, 32, 3), np.uint8))
    reader = ShardReader(write_shards(tmp_path, [[jpeg + bytes(10_000)] * 512] * 8))
    reads, read = Counter(), reader.read
    monkeypatch.setattr(reader, "read", lambda group: reads.update([group]) or read(group))

    batches = load(reader, tiny(batch_size=4), range(1024), share=range(2), px=32)

    tracemalloc.start()
    for _ in batches:
        pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert list(reads.values()) == [1] * 64
    assert peak < 3e6  # It reads 21 MB.


@pytest.mark.slow
def test_ten_million_tiles_in_a_thousand_shards_load_in_bounded_memory(tmp_path):
    (shard,) = write_shards(tmp_path, [sample_jpegs(100) * 100])
    links = [UPath(tmp_path / f"link-{index}.parquet") for index in range(1000)]
    for link in links:
        os.link(str(shard), str(link))
    before, peak = psutil.Process().memory_info().rss, 0

    reader = ShardReader(links)
    for _ in load(reader, tiny(batch_size=1024), range(100), share=range(256), threads=2, px=224):
        peak = max(peak, psutil.Process().memory_info().rss - before)

    assert reader.tiles == 10_000_000
    assert peak < 700e6  # One of four workers.


def test_forked_workers_read_a_dataset_from_s3(shards, s3_bucket):
    remote = as_path(s3_bucket) / "shard.parquet"
    remote.write_bytes(shards[2].read_bytes())

    (batch,) = DataLoader(TileDataset([remote]), 5, num_workers=1, multiprocessing_context="fork", timeout=60)

    images = pq.read_table(str(shards[2]))["image"].to_pylist()
    np.testing.assert_array_equal(batch, [simplejpeg.decode_jpeg(image) for image in images])


def test_a_worker_with_a_small_share_has_many_requests_to_s3_in_flight(tmp_path, s3_server, s3_bucket, monkeypatch):
    (shard,) = write_shards(tmp_path, [[simplejpeg.encode_jpeg(np.zeros((32, 32, 3), np.uint8))] * 32 * 64])
    (as_path(s3_bucket) / shard.name).write_bytes(shard.read_bytes())
    all_in_flight = threading.Barrier(64, timeout=30)

    def hold_until_all_have_come(method, path):
        if not all_in_flight.broken:
            all_in_flight.wait()

    with flaky_proxy(s3_server) as proxy:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": proxy.endpoint})
        reader = ShardReader([as_path(s3_bucket) / shard.name])
        proxy.choose_fault = hold_until_all_have_come

        batches = list(load(reader, tiny(batch_size=32), range(64), px=32))

    assert len(batches) == 64 and not all_in_flight.broken


def test_closing_the_loader_ends_its_threads(shards):
    batches = load(ShardReader(shards), tiny(), range(10_000), threads=2)
    next(batches)

    batches.close()

    assert not [thread for thread in threading.enumerate() if thread.name.startswith("loader")]


@pytest.mark.parametrize(
    "damage", ["flipped bit", "bad footer", "cut short", "empty", "no JPEG", "small tiles", "large tiles"]
)
def test_a_damaged_shard_is_named(tmp_path, damage):
    (path,) = drawn_shards(tmp_path, [12], px={"small tiles": 32, "large tiles": 96}.get(damage, PX))
    content = bytearray(path.read_bytes())
    if damage == "flipped bit":
        content[len(content) // 2] ^= 1
    if damage == "bad footer":
        content[-400:-8] = bytes(392)
    path.write_bytes({"cut short": content[:-100], "empty": b""}.get(damage, content))
    if damage == "no JPEG":
        write_shards(tmp_path, [[b"text"] * 12])

    with pytest.raises(InputError, match=r"slide-0\.parquet is damaged"):
        next(load(ShardReader([UPath(path)]), tiny(), range(1)))
