"""Change each setting in turn: exactly the results that depend on it get a new key in the printed plan."""

import dataclasses
import re
import typing
from functools import reduce

import pytest

import wisemae_ray
from tests.encoders.small_encoders import write_encoder
from tests.pretraining.helpers import saved_vit
from wisemae_ray import load_config
from wisemae_ray.config.loading import settings_tree

STAGES = ["tiles", "pretrain", "embed", "mil"]
KINDS = ["tiles", "encoders", "features", "mil"]
# These say where and how fast, never what.
DECIDE_NOTHING = {
    *("out", "device", "workers", "tiles.reader", "tiles.enlarge", "tiles.stall_timeout_s", "embed.batch_size"),
    *("pretrain.keep", "pretrain.probe"),
    *("pretrain.checkpoint_every", "pretrain.again", "pretrain.micro_batch", "pretrain.precision", "pretrain.fused"),
    "finetune.micro_batch",
}
# These are paths. What they hold enters through fingerprints, which other tests cover.
NAME_FILES = {"tiles.include_areas", "tiles.exclude_areas", "pretrain.slides", "pretrain.init"}
OF_ADAPTING = {"pretrain.view_size", "pretrain.adapt_lr", "pretrain.layer_decay", "pretrain.lora_rank"}
OTHER_VALUES = {
    "out": "elsewhere",
    "tiles.mpp": 0.5,
    "tiles.size": 112,
    "tiles.wavelet": "haar",
    "pretrain.objective": "gcmae",
    "pretrain.width": 64,
    "pretrain.decoder_width": 64,
    "mil.subtyping": True,
    "mil.site_robust": False,
    "mil.balance_classes": False,
    "mil.lr": 0.1,
    "mil.weight_decay": 0.5,
    "mil.models": ["max"],
    "mil.search": {"lr": [0.1, 0.2]},
    "finetune.micro_batch": 4,
}
SETTINGS = [
    name
    for name in settings_tree()
    if (name.partition(".")[0] in STAGES or name in ("out", "device", "workers", "seed"))
    and name not in NAME_FILES | OF_ADAPTING
]
EVERY_RESULT = {"sweep.score_by": ["mil", "probe", "finetune"], "sweep.variants": {"only": {}}}


@pytest.fixture(scope="module")
def planned(drawn, tmp_path_factory):
    out = tmp_path_factory.mktemp("planned")

    def planned(*settings):
        plan = wisemae_ray.inspect(drawn, {"out": out, "pretrain.objective": "contrastive"}, *settings)
        keys = {}
        for kind, key in re.findall(r"(?:to do|done) +(\w+)/(\S+)", plan):
            keys.setdefault(kind, set()).add(key)
        return keys

    planned.usual = planned(EVERY_RESULT)
    return planned


def another_value(name):
    hint, value = settings_tree()[name].hint, reduce(getattr, name.split("."), load_config())
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if typing.get_origin(hint) is typing.Literal:
        return next(choice for choice in typing.get_args(hint) if choice != value)
    if isinstance(value, bool):
        return not value
    return value * 0.9 or 0.1 if isinstance(value, float) else (value or 0) + 2


def redone(planned, settings):
    return {kind for kind, keys in planned(EVERY_RESULT, settings).items() if keys != planned.usual[kind]}


@pytest.fixture(scope="module")
def adapting(tmp_path_factory):
    return {"pretrain.objective": "invariance", "pretrain.init": saved_vit(tmp_path_factory.mktemp("start"))}


@pytest.mark.parametrize("name", sorted(OF_ADAPTING))
def test_a_setting_of_adapting_redoes_only_an_adaptation(planned, adapting, name):
    change = {name: another_value(name)}

    assert planned(EVERY_RESULT, adapting, change)["encoders"] != planned(EVERY_RESULT, adapting)["encoders"]
    assert not redone(planned, change)


@pytest.mark.parametrize(("given", "mpp"), [({}, "0.5"), ({"tiles.mpp": 1.0}, "1")])
def test_an_adapted_encoder_decides_the_scale_unless_the_user_does(planned, adapting, given, mpp):
    keys = planned(EVERY_RESULT, adapting, given)

    assert all(f"-mpp{mpp}-" in key for key in keys["tiles"])
    assert all(key.startswith("adapted-invariance") for key in keys["encoders"])


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_redoes_its_stage_and_what_follows(planned, name):
    first = (
        len(STAGES) if name in DECIDE_NOTHING else STAGES.index("pretrain" if name == "seed" else name.split(".")[0])
    )

    found = redone(planned, {name: another_value(name)})

    assert found & set(KINDS) == set(KINDS[first:])
    assert ("probes" in found) == (first < STAGES.index("mil"))
    if name in DECIDE_NOTHING or name.startswith("mil."):
        assert not found & {"samples", "finetunes"}


@pytest.mark.parametrize("name", [name for name in settings_tree() if name.startswith("finetune.")])
def test_a_setting_of_fine_tuning_redoes_only_that(planned, name):
    expected = {"finetune.micro_batch": set(), "finetune.tiles_per_slide": {"samples", "finetunes"}}

    assert redone(planned, {name: another_value(name)}) == expected.get(name, {"finetunes"})


@pytest.mark.parametrize("split", [{"seed": 1}, {"ratios": "5:2:3"}])
def test_another_split_keeps_only_what_is_cut_from_slides(planned, split):
    assert planned.usual.keys() - redone(planned, {"split": split}) == {"tiles", "samples"}


def test_a_supplied_encoders_bags_follow_the_tissue_and_not_the_selection(planned, tmp_path):
    write_encoder(tmp_path / "encoder")

    def key(**settings):
        return planned({"encoder": tmp_path / "encoder"}, settings)["features"]

    assert key(tiles={"wavelet": "haar", "keep": 0.5}) == key()
    assert key(tiles={"min_tissue": 0.5}) != key()
    assert key(tiles={"wavelet": "haar"}, embed={"bag": "selected"}) != key(embed={"bag": "selected"})


def test_a_supplied_encoder_runs_at_20x_unless_it_or_the_user_says_otherwise(planned, tmp_path):
    write_encoder(tmp_path / "foreign")
    write_encoder(tmp_path / "ours", config={"wisemae": {"mpp": 1.0, "tile_px": 32}})

    def scale(**settings):
        return re.search(r"mpp([\d.]+)", *planned(settings)["features"])[1]

    assert scale() == "0.25"
    assert scale(encoder=tmp_path / "foreign") == "0.5"
    assert scale(encoder=tmp_path / "foreign", tiles={"mpp": 0.25}) == "0.25"
    assert scale(encoder=tmp_path / "ours") == "1"


def test_a_setting_that_the_objective_ignores_needs_no_second_encoder(planned):
    grid = {"pretrain.objective": ["mae", "contrastive"], "pretrain.temperature": [0.1, 0.3]}

    assert sorted(key.split("-")[1] for key in planned({"sweep.grid": grid})["encoders"]) == ["contrastive"] * 2 + [
        "mae"
    ]


@pytest.mark.parametrize("section", ["tiles", "split", "pretrain", "embed"])
def test_a_setting_that_a_later_release_adds_orphans_nothing(finished, no_ray, section):
    old = getattr(finished.config, section)
    later = dataclasses.make_dataclass(
        type(old).__name__, [("novelty", int, 1)], bases=(type(old),), frozen=True, kw_only=True
    )

    def plan(**novelty):
        from wisemae_ray.commands.inspection import describe_plan

        return describe_plan(dataclasses.replace(finished.config, **{section: later(**vars(old), **novelty)}))

    assert "to do" not in plan()
    assert "to do" in plan(novelty=2) or section == "split"
