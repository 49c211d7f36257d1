from pathlib import Path

import pytest

from tests.commands import ROOT
from wisemae_ray import Config, InputError, load_config
from wisemae_ray.cli import parse_arguments


def from_flags(*arguments):
    _, files, flags = parse_arguments(["run", *arguments])
    return load_config(*files, flags)


def from_yaml(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "settings.yaml"
    path.write_bytes(text.encode(encoding))
    return load_config(path)


def test_later_sources_win_setting_by_setting(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\ntiles: {keep: 0.5, wavelet: haar}")
    (tmp_path / "b.yaml").write_text("seed: 2\ntiles.keep: 0.4")

    config = from_flags("--seed", "3", "--config", f"{tmp_path}/a.yaml", "--config", f"{tmp_path}/b.yaml")

    assert (config.seed, config.tiles.keep, config.tiles.wavelet) == (3, 0.4, "haar")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_means_what_its_setting_wants(tmp_path, encoding):
    text = "label_column: no\r\nslides: 007\r\nout: Öl\r\n"
    text += "split: {ratios: 6:2:2}\r\npretrain: {lr: 3e-4, again: yes}\r\nmil:\r\n"

    config = from_yaml(tmp_path, text, encoding)

    assert (config.label_column, config.slides, config.out) == ("no", "007", "Öl")
    assert (config.split.ratios, config.pretrain.lr, config.pretrain.again) == ((6, 2, 2), 3e-4, True)


@pytest.mark.parametrize("spelling", [["wise", "max"], ["wise,max"], ["[wise, max]"], ['["wise","max"]']])
def test_a_list_may_be_typed_in_any_usual_way(spelling):
    assert from_flags("--mil.models", *spelling).mil.models == ["wise", "max"]


def test_paths_and_patterns_stay_as_typed():
    config = from_flags("--slides", "a, b: #c", "--label_pattern", "[a-z]", "--labels", "x.csv", "--labels", "y.csv")

    assert (config.slides, config.label_pattern, config.labels) == ("a, b: #c", "[a-z]", ["x.csv", "y.csv"])


def test_python_values_and_configs_are_taken():
    config = load_config(Config(seed=4), slides=[Path("a")], out=Path("b"), tiles={"keep": 1})

    assert (config.seed, config.slides, config.out, config.tiles.keep) == (4, ["a"], "b", 1)
    assert load_config(config) == config


def test_values_to_try_get_their_settings_types():
    config = from_flags(
        "--sweep.grid", "{pretrain: {lr: [1e-3, 1e-4]}, encoder: [null, '18']}", "--mil.search", "{max_bag: [8, 16]}"
    )

    assert config.sweep.grid == {"pretrain.lr": [1e-3, 1e-4], "encoder": [None, "18"]}
    assert config.mil.search == {"max_bag": [8, 16]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("tiles:\n\tkeep: 1", "line 2"),
        ("mask_ratio: 0.5", "Did you mean pretrain.mask_ratio"),
        ("tiles: {keep: 20}", "tiles.keep is 20"),
        ("tiles: {keep: nan}", "tiles.keep is nan"),
        ("tiles: {size: 22.4}", "tiles.size is '22.4'"),
        ("\n", "is empty"),
        ("- seed", "must hold settings"),
        ("sweep: {grid: {tiles.wavlet: [haar]}}", "Did you mean tiles.wavelet"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, text, words):
    with pytest.raises(InputError, match=rf"settings\.yaml.*{words}"):
        from_yaml(tmp_path, text)


def test_aliases_repeat_settings(tmp_path):
    config = from_yaml(tmp_path, "sweep: {variants: {a: {mil: &short {epochs: 2}}, b: {mil: *short}}}")

    assert config.sweep.variants == {"a": {"mil.epochs": 2}, "b": {"mil.epochs": 2}}


def test_the_cpu_recipe_is_built_in():
    assert load_config("cpu") == load_config(ROOT / "configs/cpu.yaml") != Config()


def test_the_cpu_recipe_leaves_the_geometry_and_the_bag_alone():
    config = load_config(ROOT / "configs/cpu.yaml")

    assert (config.tiles, config.embed) == (Config().tiles, Config().embed)


def test_a_no_break_space_is_named(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .* no-break spaces"):
        from_yaml(tmp_path, "mil:\n  seeds:\xa02\n  epochs: 3\n")
