"""Write docs/settings.md from the settings' docstrings: `python -m docs.tools.settings_page`."""

import inspect
from itertools import groupby
from pathlib import Path

from wisemae_ray.config.help import describe
from wisemae_ray.config.loading import settings_tree

PAGE = Path(__file__).parents[1] / "settings.md"
_OPENING = """\
# Settings

Give a setting as a flag (`--tiles.keep 0.1`), in a [YAML file](commands.md#settings) or from [Python](python.md).
`wisemae COMMAND --help` shows the ones that a command needs. A setting with no default here is unset, and its meaning
says what happens then.

<!-- Written by `python -m docs.tools.settings_page` from the docstrings in wisemae_ray/config. Edit those. -->
"""


def settings_page() -> str:
    tree, parts = settings_tree(), [_OPENING]
    for section, group in groupby(tree, key=lambda name: name.rpartition(".")[0]):
        names = list(group)
        parts += [
            f"## {section or 'General'}\n",
            f"{inspect.getdoc(tree[names[0]].section)}\n",
            "| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(map(_row, names)),
        ]
    return "\n".join(parts)


def _row(name: str) -> str:
    setting = describe(name)
    choices = f" One of {', '.join(f'`{choice}`' for choice in setting.choices)}." if setting.choices else ""
    return f"| `{name}` | {setting.default and f'`{setting.default}`'} | {setting.meaning}{choices} |\n"


if __name__ == "__main__":
    PAGE.write_text(settings_page(), encoding="utf-8")
