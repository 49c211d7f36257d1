"""Change each setting in turn: exactly the results that depend on it get a new key."""

import typing
from dataclasses import replace
from functools import reduce

import pandas as pd
import pytest

from wisemae_ray import load_config
from wisemae_ray.config.loading import settings_tree
from wisemae_ray.stages import finetune, probe, sampling
from wisemae_ray.stages.embed import features_result
from wisemae_ray.stages.judging import mil_job
from wisemae_ray.stages.mil import MilJob, mil_result
from wisemae_ray.stages.pipeline import prepare_features
from wisemae_ray.stages.pretrain import recipe_of
from wisemae_ray.stages.study import open_studies
from wisemae_ray.stages.tiles import tiles_job, tiles_result
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.keys import digest

STAGES = ["tiles", "pretrain", "embed", "mil"]
# These say where and how fast, never what.
DECIDE_NOTHING = {
    *("out", "device", "workers", "tiles.reader", "tiles.enlarge", "tiles.stall_timeout_s", "embed.batch_size"),
    "pretrain.keep",
    *("pretrain.checkpoint_every", "pretrain.again", "pretrain.micro_batch", "pretrain.precision", "pretrain.fused"),
}
# These are paths. What they hold enters through fingerprints, which other tests cover.
NAME_FILES = {"tiles.include_areas", "tiles.exclude_areas", "pretrain.slides", "pretrain.init"}
OTHER_VALUES = {
    "out": "elsewhere",
    "tiles.wavelet": "haar",
    "pretrain.width": 64,
    "pretrain.decoder_width": 64,
    "mil.subtyping": True,
    "mil.models": ["max"],
    "mil.search": {"lr": [0.1, 0.2]},
    "finetune.micro_batch": 4,
}
SETTINGS = [
    name
    for name in settings_tree()
    if (name.partition(".")[0] in STAGES or name in ("out", "device", "workers", "seed")) and name not in NAME_FILES
]


def keys(config):
    tiles = tiles_result(config).key
    encoder = digest(recipe_of(config, tiles))
    features = features_result(config, "encoder", encoder).key
    splits = pd.DataFrame([["a", "a", "x", 0, "train"]], columns=["slide_id", "patient", "label", "fold", "split"])
    bags = FeatureSet(key=features, files={}, fingerprints={"a": "1"}, encoder=None, tiles=None, embed=None)
    return [
        tiles,
        encoder,
        features,
        mil_result(MilJob(config=config, splits=splits, features={0: [bags]}, remarks={})).key,
    ]


def another_value(name):
    hint, value = settings_tree()[name].hint, reduce(getattr, name.split("."), load_config())
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if typing.get_origin(hint) is typing.Literal:
        return next(choice for choice in typing.get_args(hint) if choice != value)
    if isinstance(value, bool):
        return not value
    return value * 0.9 or 0.1 if isinstance(value, float) else (value or 0) + 2


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_redoes_its_stage_and_what_follows(name):
    first = (
        len(STAGES) if name in DECIDE_NOTHING else STAGES.index("pretrain" if name == "seed" else name.split(".")[0])
    )

    before, after = keys(load_config()), keys(load_config({name: another_value(name)}))

    assert [old != new for old, new in zip(before, after, strict=True)] == [at >= first for at in range(len(STAGES))]


def test_a_setting_redoes_exactly_the_judgements_that_read_it(finished, no_ray, monkeypatch):
    (study,) = open_studies([finished.config])
    prepare_features([study])
    records = tiles_job(study.config, study.sources).finished()
    monkeypatch.setattr(sampling, "process_slides", lambda job, before_work: records)

    def judgements(study):
        return {
            "mil": mil_result(mil_job(study)).key,
            "probe": probe._plan(study).result.key,
            "samples": sampling.sample_tiles(study).key,
            "finetune": finetune._plan(study).result.key,
        }

    def redone(changed):
        return {name for name, key in judgements(changed).items() if key != before[name]}

    before = judgements(study)
    expected = {name: {name.partition(".")[0]} for name in settings_tree() if name.startswith(("mil.", "finetune."))}
    expected |= {name: set() for name in (*DECIDE_NOTHING, "finetune.micro_batch")}
    expected |= {"seed": set(before), "finetune.tiles_per_slide": {"samples", "finetune"}}
    for name, results in expected.items():
        assert redone(replace(study, config=load_config(study.config, {name: another_value(name)}))) == results, name
    for split in ({"seed": 1}, {"ratios": "5:2:3"}):
        (other,) = open_studies([load_config(study.config, split=split)])
        assert redone(replace(study, splits=other.splits)) == {"mil", "probe", "finetune"}


def test_a_supplied_encoders_bags_follow_the_tissue_and_not_the_selection():
    def key(**settings):
        return features_result(load_config(**settings), "encoder", "weights").key

    assert key(tiles={"wavelet": "haar", "keep": 0.5}) == key()
    assert key(tiles={"min_tissue": 0.5}) != key()
    assert key(tiles={"wavelet": "haar"}, embed={"bag": "selected"}) != key(embed={"bag": "selected"})
