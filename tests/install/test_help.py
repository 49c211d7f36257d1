import re
import shlex

import pytest

from docs.tools.settings_page import PAGE, settings_page
from wisemae_ray import api, load_config
from wisemae_ray.cli import main, parse_arguments
from wisemae_ray.config.help import describe
from wisemae_ray.config.loading import settings_tree


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


def flags_in(text):
    return set(re.findall(r"^  --(\S+)", text, re.MULTILINE))


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--out", "run", "-h"]])
def test_help_without_a_command_lists_the_commands_and_no_setting(capsys, arguments):
    text = printed(capsys, *arguments)

    assert tuple(re.findall(r"^  ([a-z]+) ", text, re.MULTILINE)) == api.COMMANDS
    assert not flags_in(text)


def test_a_command_shows_its_own_settings_wherever_help_stands(capsys):
    text = printed(capsys, "clean", "--help")

    assert flags_in(text) == {"out", "delete"}
    assert text == printed(capsys, "--help", "clean") == printed(capsys, "clean", "--out", "runs", "-h")


def test_every_setting_is_in_some_help_and_every_example_is_accepted(capsys):
    shown = set()
    for command in api.COMMANDS:
        text = printed(capsys, command, "--help")
        parsed, files, flags = parse_arguments(shlex.split(re.search(r"Example:\n  wisemae (.*)", text)[1]))
        load_config(*files, flags)
        assert parsed == command
        shown |= flags_in(text)

    assert shown == set(settings_tree()), "Name a new setting in wisemae_ray/commands/usage.py"


def test_every_setting_has_a_meaning_and_a_default_that_can_be_typed_back():
    described = [describe(name) for name in settings_tree()]
    typed = {setting.name: setting.default for setting in described if setting.default}
    del typed["pretrain.warmup"]  # 40/300 is shown rounded.

    assert all(setting.meaning.endswith(".") for setting in described)
    assert load_config(typed) == load_config()


def test_the_page_of_settings_is_current():
    assert PAGE.read_text(encoding="utf-8") == settings_page(), "Run python -m docs.tools.settings_page"
