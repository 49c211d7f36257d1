import io
import re
import shutil

import numpy as np
import pandas as pd
from PIL import Image

from tests.commands import DEMO_SETTINGS, ROOT


def test_the_examples_run_and_give_what_they_say(finished, tmp_path, monkeypatch):
    shutil.copy(DEMO_SETTINGS, tmp_path / "settings.yaml")
    shutil.copy(finished.labels, tmp_path)
    shutil.copytree(finished.slides, tmp_path / "slides")
    monkeypatch.chdir(tmp_path)
    names = {}

    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(example, names)

    stored = pd.concat(pd.read_parquet(names["tiles"] / f"shards/{name}.parquet") for name in names["allowed"])
    assert names["result"] == finished.mil
    assert names["regions"].selected.sum() == np.ceil(len(names["regions"]) / 2)
    assert (names["energies"].shape, names["batch"].shape) == ((8,), (16, 224, 224, 3))
    assert len(names["dataset"]) == names["rows"].count() == len(stored)
    assert names["first"]["image"] in set(stored.image)
    last = np.asarray(Image.open(io.BytesIO(stored.image.iloc[-1])), float)
    assert np.abs(names["dataset"][-1] - last).mean() < 1
    assert (tmp_path / "selection.png").exists()
