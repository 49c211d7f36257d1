import shutil
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from tests.drawn_slides import source_of, tissue, tissue_on_glass, write_slide
from tests.slides.reading import square_of
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.errors import SlideError
from wisemae_ray.selection.tiling import tile_slide
from wisemae_ray.slides.storage import local_slide, slide_files
from wisemae_ray.workspace.files import as_path


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def upload(path, folder):
    (as_path(folder) / path.name).write_bytes(path.read_bytes())
    return as_path(folder) / path.name


def test_a_remote_slide_gives_the_same_shard_and_leaves_no_scratch(tmp_path, s3_bucket, scratch):
    path = write_slide(tmp_path / "a #1 é.svs", tissue_on_glass(2, 1), "aperio-jpeg")
    local, remote = source_of(path), source_of(upload(path, s3_bucket))
    folders = as_path(tmp_path / "out"), as_path(f"{s3_bucket}/out")

    for source, folder in zip((local, remote), folders, strict=True):
        tile_slide(source, TileSettings(), folder, seed=0, device="cpu", threads=2)

    assert slide_files(remote.path).stamp == slide_files(remote.path).stamp
    assert remote.fingerprint == local.fingerprint
    assert len({(folder / "shards" / "a #1 é.parquet").read_bytes() for folder in folders}) == 1
    assert not list(scratch.iterdir())


def test_a_remote_dicom_folder_is_one_slide(real_data, s3_bucket):
    folder = real_data / "slides" / "CMU-1-Small-Region-dicom"
    for file in folder.iterdir():
        upload(file, f"{s3_bucket}/series")

    assert source_of(f"{s3_bucket}/series").fingerprint == source_of(folder).fingerprint
    np.testing.assert_array_equal(square_of(f"{s3_bucket}/series", (900, 900), 300), square_of(folder, (900, 900), 300))


def test_an_mrxs_file_travels_with_its_data_folder(s3_bucket):
    for name in ("a.mrxs", "a/Slidedat.ini", "a/Data0000.dat", "ab/Data0000.dat"):
        (as_path(s3_bucket) / name).write_text(name)

    with local_slide(slide_files(as_path(s3_bucket) / "a.mrxs")) as path:
        copied = {str(file.relative_to(path.parent)): file.read_text() for file in path.parent.rglob("*.*")}

    assert copied == {name: name for name in ("a.mrxs", "a/Slidedat.ini", "a/Data0000.dat")}


def test_scratch_of_a_killed_worker_is_deleted_and_that_of_a_live_one_is_not(tmp_path, s3_bucket, scratch):
    files = slide_files(upload(write_slide(tmp_path / "a.tif", tissue(300, 300)), s3_bucket))
    with local_slide(files) as live:
        left_behind = shutil.copytree(live.parent, f"{live.parent}-killed")
        with local_slide(files) as second:
            assert set(scratch.iterdir()) == {live.parent, second.parent}, left_behind


def test_too_little_scratch_is_refused_before_the_download(tmp_path, s3_bucket, monkeypatch):
    files = slide_files(upload(write_slide(tmp_path / "a.tif", tissue(300, 300)), s3_bucket))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))

    with pytest.raises(SlideError, match=r"a\.tif.*TMPDIR"), local_slide(files):
        pass
