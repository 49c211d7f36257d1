import pytest

from tests.commands import BRIEF, DEMO_SETTINGS, flags, wisemae
from tests.encoders.small_encoders import write_encoder
from wisemae_ray.cohort.synthetic import draw_cohort

pytestmark = pytest.mark.slow


@pytest.fixture
def arguments(tmp_path):
    slides, labels = draw_cohort(tmp_path / "cohort")
    return ["--config", DEMO_SETTINGS, *flags(BRIEF | {"slides": slides, "labels": labels, "out": tmp_path / "runs"})]


def test_with_a_supplied_encoder_nothing_is_tiled_or_pretrained(tmp_path, arguments):
    write_encoder(tmp_path / "encoder")

    features = wisemae("embed", *arguments, "--encoder", tmp_path / "encoder").result

    assert list(features.glob("*.h5"))
    assert not {"tiles", "encoders"} & {path.name for path in (tmp_path / "runs").iterdir()}


def test_the_workers_warnings_reach_the_user_once(arguments):
    command = ["pretrain", *arguments, "--workers", 2]
    encoder = wisemae(*command).result
    (encoder / "model/config.json").unlink()
    (checkpoint,) = encoder.glob("checkpoints/*")
    checkpoint.write_bytes(b"")

    again = wisemae(*command)

    assert again.result == encoder
    assert again.err.count(f"{checkpoint} is damaged") == 1, again.err
