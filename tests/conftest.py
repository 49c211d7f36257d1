import os
import uuid
from pathlib import Path

import pytest

# Without these, S3 clients ask a cloud's metadata address for credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("WISEMAE_TEST_DATA")
    if not folder:
        pytest.skip("set WISEMAE_TEST_DATA to the folder of real slides, tiles and labels")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def s3_server():
    """An S3 server on loopback, in a process of its own, so that it answers while a test holds the GIL."""
    pytest.importorskip("moto")
    from tests.servers import moto_server

    with moto_server() as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        yield endpoint


@pytest.fixture
def s3_bucket(s3_server):
    """The URI of a new, empty bucket."""
    import s3fs

    name = f"test-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem(skip_instance_cache=True).mkdir(name)
    return f"s3://{name}"
