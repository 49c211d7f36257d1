import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from wisemae_ray.workspace import locks
from wisemae_ray.workspace.files import as_path, file_sizes, write_bytes
from wisemae_ray.workspace.locks import exclusive

LEASE_S = 1.5


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", LEASE_S)


@pytest.mark.parametrize("place", ["tmp_path", "s3_bucket"])
def test_holders_take_turns_even_if_one_outlasts_a_lease(request, place):
    folder, events = as_path(request.getfixturevalue(place)) / "result", []

    def hold(_):
        with exclusive(folder):
            events.append("in")
            time.sleep(1.5 * LEASE_S if len(events) == 1 else 0.05)
            events.append("out")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(hold, range(3)))

    assert events == ["in", "out"] * 3
    assert not any(file_sizes(folder).values())


def test_a_killed_holders_claim_on_a_store_runs_out(s3_bucket):
    write_bytes(as_path(s3_bucket) / ".claims/killed", b"never renewed")
    started = time.monotonic()

    with exclusive(as_path(s3_bucket)):
        assert time.monotonic() - started > LEASE_S

    assert file_sizes(as_path(s3_bucket)) == {}
