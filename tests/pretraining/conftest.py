import pytest

from tests.pretraining.helpers import drawn_shards


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Very uneven shards of 88 tiles in all: seven steps of 12 an epoch, and four tiles over."""
    return drawn_shards(tmp_path_factory.mktemp("shards"), [1, 70, 5, 12])
