"""Each file of a workspace, cut short or with a flipped bit: a command that reads it gives the same, or names it."""

import shutil

import pytest

import wisemae_ray
from tests.commands import BRIEF_FINETUNE
from wisemae_ray import InputError


def cut(content):
    return content[: len(content) // 2]


def flip(content):
    """In text, change a digit, which leaves it well formed."""
    digits = [at for at, byte in enumerate(content) if chr(byte) in "0123456789"] if content.isascii() else []
    at = digits[len(digits) // 3] if digits else len(content) * 2 // 3
    if content.startswith(b"PAR1") and len(content) < 10_000:
        at = 40  # A small table is mostly footer, parts of which nothing uses.
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def garble(whole):
    """Tables and JSON have no checksum, so only damage that makes them unreadable is noticed."""
    return whole[: len(whole) // 2] + b"\xff" + whole[len(whole) // 2 :]


DAMAGES = pytest.mark.parametrize("damage", [cut, flip])


def harm(finished, pattern, damage):
    path = min(finished.out.glob(pattern))
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    return path, whole


def predict(finished):
    (features,) = finished.out.glob("features/*")
    return wisemae_ray.predict(model=finished.mil, features=features, out=finished.out)


COMMANDS = {
    "mil": lambda finished: wisemae_ray.mil(finished.config),
    "clam": lambda finished: wisemae_ray.export(out=finished.out, to="clam"),
    "stamp": lambda finished: wisemae_ray.export(out=finished.out, to="stamp"),
    "qupath": lambda finished: wisemae_ray.export(out=finished.out, to="qupath"),
    "predict": predict,
    "predict a slide": lambda finished: wisemae_ray.predict(
        model=finished.mil, slides=min(finished.slides.iterdir()), out=finished.out
    ),
}


@DAMAGES
@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("splits/*.csv", "mil"),
        ("encoders/*/model/model.safetensors", "mil"),
        ("encoders/*/model/config.json", "mil"),
        ("encoders/*/slides.csv", "mil"),
        ("encoders/*/lineage.json", "mil"),
        ("mil/*/metrics.csv", "mil"),
        ("features/*/*.h5", "clam"),
        ("features/*/*.h5", "stamp"),
        ("features/*/*.h5", "predict"),
        ("features/*/manifest.csv", "clam"),
        ("mil/*/splits.csv", "clam"),
        ("mil/*/features.json", "clam"),
        ("tiles/*/regions/*", "qupath"),
        ("mil/*/models/*/classifier.json", "predict"),
        ("mil/*/models/*/*.safetensors", "predict"),
        ("mil/*/models/*/encoder0/model.safetensors", "predict a slide"),
    ],
)
def test_a_damaged_file_is_named_and_never_used(finished, no_ray, pattern, command, damage):
    path, _ = harm(finished, pattern, garble if pattern.endswith((".csv", ".json")) else damage)

    with pytest.raises(InputError) as refusal:
        COMMANDS[command](finished)

    assert str(path) in str(refusal.value)


@pytest.mark.parametrize("damage", [cut, garble])
def test_bookkeeping_mends_itself(finished, no_ray, damage):
    wisemae_ray.run(finished.config)
    patterns = ("cohort.csv", "latest.json", "*/*/manifest.csv")
    harmed = dict(harm(finished, pattern, damage) for pattern in patterns)
    for kind in ("tiles", "encoders", "features"):
        harm(finished, f"{kind}/*/settings.json", damage)
    harm(finished, "headers.json", damage)

    assert wisemae_ray.run(finished.config) == finished.mil

    assert {path: path.read_bytes() for path in harmed} == harmed
    assert "damaged" not in (finished.out / "report.html").read_text()


@pytest.mark.slow
@DAMAGES
def test_a_damaged_record_or_encoder_is_made_again(finished, damage):
    harm(finished, "tiles/*/ledger/*", damage)
    weights, whole = harm(finished, "encoders/*/model/model.safetensors", damage)
    with pytest.raises(InputError, match="delete its folder model/"):
        wisemae_ray.mil(finished.config)
    shutil.rmtree(weights.parent)

    assert wisemae_ray.mil(finished.config) == finished.mil
    assert weights.read_bytes() == whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "command", "settings"),
    [
        ("tiles/*/shards/*", "pretrain", {"pretrain.max_steps": 20}),
        ("features/*/*.h5", "mil", {"mil.epochs": 2, "mil.seeds": 1}),
        ("features/*/*.h5", "probe", {}),
        ("samples/*/*.parquet", "finetune", BRIEF_FINETUNE),
    ],
)
def test_a_flipped_bit_stops_training_and_deleting_the_file_mends_it(finished, pattern, command, settings):
    if command == "finetune":
        shutil.rmtree(wisemae_ray.finetune(finished.config, settings))
    trained_on = (next(finished.out.glob("encoders/*")) / "slides.csv").read_text().splitlines()[1].split(",")[0]
    path, whole = harm(finished, f"{pattern.rpartition('/')[0]}/{trained_on}.*", flip)

    with pytest.raises(InputError, match=rf"{path.name}.*[Dd]elete it"):
        getattr(wisemae_ray, command)(finished.config, settings)
    path.unlink()
    getattr(wisemae_ray, command)(finished.config, settings)

    assert path.read_bytes() == whole
