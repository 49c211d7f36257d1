import subprocess
import sys
import tempfile

import h5py
import numpy as np
import pytest

from tests.classifiers.planted import write_bag
from wisemae_ray.classifiers import node_cache
from wisemae_ray.classifiers.node_cache import FeatureFile, mapped
from wisemae_ray.workspace.files import as_path

READER = """
import sys
from wisemae_ray.classifiers.node_cache import FeatureFile, mapped
from wisemae_ray.workspace.files import as_path
bag = mapped(FeatureFile(as_path(sys.argv[1]), "f"))
print(bag.open().sum(), bag.filename, flush=True)
sys.stdin.read()
"""


def test_a_plain_local_file_is_read_in_place(tmp_path):
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    write_bag(tmp_path / "slide.h5", values)
    bag = mapped(FeatureFile(as_path(tmp_path / "slide.h5"), "f"))
    assert bag.filename == str(tmp_path / "slide.h5")
    np.testing.assert_array_equal(bag.open(), values)


@pytest.mark.parametrize("killed", [False, True])
def test_processes_share_one_copy_of_a_chunked_file_until_the_last_has_gone(killed, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with h5py.File(tmp_path / "slide.h5", "w") as file:
        file.create_dataset("features", data=np.ones((4, 3)), chunks=(1, 3))
    command = [sys.executable, "-c", READER, str(tmp_path / "slide.h5")]
    first, second = (subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in "12")
    with first, second:
        answers = {first.stdout.readline(), second.stdout.readline()}
        (copy,) = tmp_path.rglob("*.npy")
        assert answers == {f"12.0 {copy}\n"}
        first.communicate()
        assert copy.exists()
        if killed:
            second.kill()
    if killed:
        node_cache.delete_unused_copies()
    assert not copy.exists()
