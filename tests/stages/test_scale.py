import os
import time

import numpy as np
import pandas as pd
import psutil
import pytest
import tifffile

from tests.commands import Wisemae, flags

pytestmark = pytest.mark.slow


def tile_many(count, picture, folder):
    """Return the result, the seconds taken and the driver's peak memory in bytes."""
    (folder / "slides").mkdir(parents=True)
    for number in range(count):
        os.link(picture, folder / "slides" / f"{number:05d}.tif")
    started, peak = time.monotonic(), 0
    geometry = {"tiles.size": 32, "tiles.mpp": 1, "tiles.score_mpp": 4}
    run = Wisemae("tiles", "--slides", folder / "slides", "--out", folder / "runs", *flags(geometry))
    driver = psutil.Process(run.pid)
    while run.poll() is None:
        peak = max(peak, driver.memory_info().rss)
        time.sleep(0.2)
    return run.finish().result, time.monotonic() - started, peak


def test_thirty_thousand_slides_take_little_more_memory_than_three_thousand(drawn, tmp_path):
    image = tifffile.imread(min(drawn["slides"].iterdir()), key=0)[384:1408:4, 896:1920:4]
    scale = {"resolution": (10_000, 10_000), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(tmp_path / "one.tif", np.ascontiguousarray(image), tile=(256, 256), compression="jpeg", **scale)

    _, few_s, few_bytes = tile_many(3_000, tmp_path / "one.tif", tmp_path / "few")
    result, many_s, many_bytes = tile_many(30_000, tmp_path / "one.tif", tmp_path / "many")

    print(f"3,000: {few_s:.0f} s, {few_bytes / 1e6:.0f} MB; 30,000: {many_s:.0f} s, {many_bytes / 1e6:.0f} MB")
    assert pd.read_csv(result / "manifest.csv").status.value_counts().to_dict() == {"ok": 30_000}
    assert many_bytes - few_bytes < 27_000 * 10_000  # Each slide's row, and never its pixels or tiles.
