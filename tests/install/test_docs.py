import re
import shlex

import pytest

from tests.commands import ROOT
from tests.install.pages import commands_in, settings_files_in
from wisemae_ray import load_config
from wisemae_ray.cli import parse_arguments
from wisemae_ray.config.loading import settings_tree
from wisemae_ray.errors import InputError

pytestmark = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: str(p.relative_to(ROOT))
)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def refusal(command):
    try:
        _, files, flags = parse_arguments(shlex.split(command, comments=True))
        load_config(*files, flags)
    except InputError as error:
        return str(error)
    return None


def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_commands_and_settings_files_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    commands = commands_in(page.read_text())
    for name, content in settings_files_in(page.read_text()).items():
        (tmp_path / name).write_text(content)
        commands.append(f"run --config {name}")

    assert {command: error for command in commands if (error := refusal(command))} == {}


def test_settings_that_are_named_exist(page):
    sections = "|".join({name.partition(".")[0] for name in settings_tree() if "." in name})

    named = re.findall(rf"(?:`|--)((?:{sections})\.(?!(?:md|py|csv|json)\b)[a-z_]+)", page.read_text())

    assert set(named) <= set(settings_tree())
