"""The settings in words, from their docstrings, for `--help` and the manual."""

import typing
from dataclasses import dataclass
from functools import cache

import docstring_parser

from wisemae_ray.config.checks import default_of
from wisemae_ray.config.loading import settings_tree


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    choices: tuple[str, ...]
    default: str  # As it is typed, or empty if the setting is unset.
    meaning: str


def describe(name: str) -> Description:
    setting = settings_tree()[name]
    options = (setting.hint, *typing.get_args(setting.hint))
    choices = [word for hint in options if typing.get_origin(hint) is typing.Literal for word in typing.get_args(hint)]
    return Description(
        name=name,
        choices=(*choices, *(("true", "false") if choices and setting.accepts(bool) else ())),
        default=_typed(default_of(setting.field)),
        meaning=" ".join(_meanings(setting.section)[setting.field.name].split()),
    )


def _typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return (":" if isinstance(value, tuple) else ",").join(map(_typed, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value in (None, {}) else str(value).lower()


@cache
def _meanings(section: type) -> dict[str, str]:
    return {item.arg_name: item.description or "" for item in docstring_parser.parse_from_object(section).params}
