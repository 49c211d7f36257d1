"""Whatever bit of a stored file flips, and wherever it is cut, a reader gives the same content or an error."""

import os
import random

import numpy as np
import pandas as pd
import pytest
import torch

from tests.workspace.test_features import VALUES, write_ours
from wisemae_ray.workspace.features import map_values, read_features
from wisemae_ray.workspace.files import as_path, read_json, read_table, write_json, write_table
from wisemae_ray.workspace.ledger import SlideRecord, write_manifest, write_record
from wisemae_ray.workspace.tensors import read_tensors, write_tensors

TENSORS = {"a": torch.rand(3, 5).T, "b": torch.ones(4, dtype=torch.bfloat16), "c": torch.tensor(7), "d": torch.ones(0)}


def bag_in(path):
    bag = read_features(path)
    return bag.values.tolist(), bag.coords.tolist(), bag.size_px


FORMATS = {
    "json": (lambda path: write_json(path, {"mpp": 0.25, "names": ["é", None]}), read_json),
    "csv": (
        lambda path: write_table(path, pd.DataFrame({"slide_id": ["007", "b"], "value": [0.5, 0.25]})),
        lambda path: read_table(path).to_dict(),
    ),
    "h5": (lambda path: write_ours(path, VALUES), bag_in),
    "mapped.h5": (lambda path: write_ours(path, VALUES), lambda path: np.array(map_values(path)).tolist()),
    "safetensors": (
        lambda path: write_tensors(path, TENSORS),
        lambda path: {name: (value.dtype, value.tolist()) for name, value in read_tensors(path).items()},
    ),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_damage_never_passes_for_content(tmp_path, suffix):
    write, read = FORMATS[suffix]
    path, draw = as_path(tmp_path / f"file.{suffix}"), random.Random(0)
    write(path)
    whole, expected, refusals = path.read_bytes(), read(path), 0
    # A JSON file whose checksum has lost its name is taken for another tool's.
    spared = range(whole.index(b"crc32"), whole.index(b"crc32") + 5) if suffix == "json" else ()
    places = [at for at, byte in enumerate(whole) if byte and at not in spared]

    for at in draw.choices(places, k=150):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert read(path) == expected, at
            except ValueError:
                refusals += 1

    assert refusals > 200


def test_tensors_come_back_from_a_file_that_others_may_read(tmp_path):
    write_tensors(as_path(tmp_path / "weights"), TENSORS)
    (tmp_path / "usual").touch()

    torch.testing.assert_close(read_tensors(as_path(tmp_path / "weights")), TENSORS, rtol=0, atol=0)
    assert os.stat(tmp_path / "weights").st_mode == os.stat(tmp_path / "usual").st_mode


def test_a_table_that_a_spreadsheet_saved_unchanged_is_sound(tmp_path):
    path, table = as_path(tmp_path / "a.csv"), pd.DataFrame({"slide_id": ["é", "b"], "fold": [0, 1]})
    write_table(path, table)

    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")

    pd.testing.assert_frame_equal(read_table(path), table)


def test_a_damaged_manifest_is_rebuilt_with_the_slides_of_other_cohorts(tmp_path):
    folder = as_path(tmp_path)
    first, second = (SlideRecord(slide_id=name, fingerprint="f", status="empty") for name in ("a.1", "b"))
    for record in (first, second):
        write_record(folder, record)
    (folder / "manifest.csv").write_bytes(b"\xff")

    write_manifest(folder, [second], {"b": folder / "b.svs"})

    assert read_table(folder / "manifest.csv").slide_id.tolist() == ["a.1", "b"]
