import hashlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest

from tests.encoders.conftest import COMMIT
from tests.encoders.small_encoders import random_tiles, write_encoder
from wisemae_ray import load_config
from wisemae_ray.cohort.seen import Seen
from wisemae_ray.encoders import backbone
from wisemae_ray.encoders.identity import identify, tile_flops
from wisemae_ray.encoders.loading import load_encoder
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.errors import InputError
from wisemae_ray.stages.embed import EmbedStep
from wisemae_ray.stages.encoder_refs import find_encoder
from wisemae_ray.stages.inputs import TRAINED_ON_FILE
from wisemae_ray.stages.slide_step import SlideStep
from wisemae_ray.stages.study import at_scale_of
from wisemae_ray.workspace.files import as_path


def test_identity_follows_the_weights_and_the_config_but_not_the_path(tmp_path, edit_config):
    write_encoder(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, moved = (identify(str(tmp_path / name), seed) for seed, name in enumerate("ab"))

    weights = bytearray((tmp_path / "a/model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (tmp_path / "a/model.safetensors").write_bytes(weights)
    edit_config(tmp_path / "b", lambda config: config["pretrained_cfg"].update(mean=[0, 0, 0]))

    assert (moved.name, moved.digest) == (first.name, first.digest)
    assert len({first.digest, *(identify(str(tmp_path / name), 0).digest for name in "ab")}) == 3


def test_only_random_encoders_depend_on_the_seed():
    assert identify("resnet18.a1_in1k", 0) == identify("resnet18.a1_in1k", 1)
    assert identify("random:resnet18", 0).digest != identify("random:resnet18", 1).digest


def test_our_result_and_its_model_folder_bring_their_scale_and_their_slides(tmp_path, monkeypatch):
    write_encoder(tmp_path / "key/model", config={"wisemae": {"mpp": 0.5, "tile_px": 32}})
    (tmp_path / "key/slides.csv").write_text("slide_id,patient,content\n007,01,c\n")
    monkeypatch.chdir(tmp_path)

    for spec in ("key", "key/model", "local-dir:key/model/"):
        found = identify(spec, 0)
        assert (found.spec, found.tiles) == (str(tmp_path / "key/model"), TileLook(0.5, 32))
        assert find_encoder(spec, 0, as_path("runs")).seen.slides.to_numpy().tolist() == [["007", "01", "c"]]
    untrained = identify("random:key", 0)
    assert untrained.tiles.mpp == 0.5
    assert not find_encoder("random:key", 0, as_path("runs")).seen.slides.size


def test_an_unfinished_pretraining_is_no_encoder(tmp_path):
    (tmp_path / "settings.json").write_text("{}")

    with pytest.raises(InputError, match="no finished result of pretrain"):
        tile_flops(str(tmp_path))


def test_a_hub_model_is_pinned_to_its_commit(hub_repository):
    write_encoder(hub_repository("lab/model"))

    found = identify("hf_hub:lab/model", 0)

    assert found.spec == f"hf-hub:lab/model@{COMMIT}"
    assert identify(found.spec, 0) == found


def test_a_download_is_identified_unread_and_checked_before_use(hub_repository):
    folder = hub_repository("lab/model")
    write_encoder(folder)
    as_a_folder, weights = identify(str(folder), 0), folder / "model.safetensors"
    content = bytearray(weights.read_bytes())
    blob = folder.parents[1] / "blobs" / hashlib.sha256(content).hexdigest()
    blob.parent.mkdir()
    content[-100] ^= 1
    blob.write_bytes(content)
    weights.unlink()
    weights.symlink_to(f"../../blobs/{blob.name}")

    assert identify("hf-hub:lab/model", 0).digest == as_a_folder.digest
    with pytest.raises(InputError, match=f"{blob.name} is damaged"):
        tile_flops("hf-hub:lab/model")


def test_a_folder_on_s3_is_the_same_encoder(tmp_path, s3_bucket):
    write_encoder(tmp_path)
    for file in tmp_path.iterdir():
        (as_path(s3_bucket) / "key/model" / file.name).write_bytes(file.read_bytes())
    specs, tiles = (str(tmp_path), f"{s3_bucket}/key"), random_tiles(2)

    assert len({identify(spec, 0).digest for spec in specs}) == 1
    assert len({load_encoder(spec, 0, "cpu")(tiles).tobytes() for spec in specs}) == 1


def test_flops_are_those_of_the_matrix_products(tmp_path):
    write_encoder(tmp_path)
    patches, tokens, width = 16, 17, 32
    block = tokens * 12 * width**2 + 2 * tokens**2 * width

    assert tile_flops(str(tmp_path)) == 2 * (patches * 192 * width + 2 * block)


def test_each_version_of_an_encoder_is_loaded_once_to_be_checked_and_counted(tmp_path, monkeypatch):
    loaded, load = [], backbone.load_backbone
    monkeypatch.setattr(backbone, "load_backbone", lambda spec, seed: loaded.append(spec) or load(spec, seed))
    counts = []

    for depth in (1, 2):
        write_encoder(tmp_path, depth=depth)
        tile_flops(str(tmp_path))
        counts.append(tile_flops(f"local-dir:{tmp_path}"))

    assert len(loaded) == 2 and counts[0] < counts[1]


def test_identifying_imports_no_torch(tmp_path):
    write_encoder(tmp_path)
    code = (
        "import sys; from wisemae_ray.encoders.identity import identify;"
        "[identify(spec, 0) for spec in sys.argv[1:]]; print({'torch', 'timm'} & set(sys.modules))"
    )

    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path, "resnet18", "random:resnet18"], capture_output=True, text=True
    )

    assert done.stdout.strip() == "set()", done.stderr


@pytest.mark.parametrize(("given", "used"), [("stored", "macenko"), ("reinhard", "reinhard")])
def test_an_encoder_brings_the_colours_that_it_was_trained_on(tmp_path, given, used):
    write_encoder(tmp_path, config=TileLook(0.5, 32, "macenko").for_config())

    config = at_scale_of(load_config(tiles={"colour": given}), find_encoder(str(tmp_path), 0, as_path(tmp_path)))

    assert (config.tiles.colour, config.tiles.mpp, config.tiles.size) == (used, 0.5, 32)


@pytest.mark.parametrize("is_unknown", [False, True])
def test_an_encoder_that_went_on_from_one_of_unknown_slides_says_so(tmp_path, is_unknown):
    slides = pd.DataFrame({"slide_id": ["a"], "patient": ["p"], "content": ["1-ab"]})
    write_encoder(tmp_path, config=TileLook(0.5, 32).for_config())
    Seen(slides, is_unknown=is_unknown).write_for_encoder(as_path(tmp_path))

    seen = find_encoder(str(tmp_path), 0, as_path(tmp_path)).seen

    assert (seen.is_unknown, seen.among(slides).tolist()) == (is_unknown, [True])


@pytest.mark.parametrize("is_unknown", [False, True])
def test_features_keep_all_that_is_known_of_their_encoders_slides(tmp_path, is_unknown, monkeypatch):
    slides, folder = pd.DataFrame({"slide_id": ["a"], "patient": ["p"], "content": ["1-ab"]}), as_path(tmp_path)
    monkeypatch.setattr(SlideStep, "run", lambda _: None)
    monkeypatch.setattr(EmbedStep, "result", SimpleNamespace(folder=folder), raising=False)
    step = object.__new__(EmbedStep)
    vars(step)["encoder"] = SimpleNamespace(seen=Seen(slides, is_unknown=is_unknown))

    step.run()

    seen = Seen.read(folder / TRAINED_ON_FILE, folder)
    assert (seen.is_unknown, seen.among(slides).tolist()) == (is_unknown, [True])
