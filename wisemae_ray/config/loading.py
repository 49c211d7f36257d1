"""Build a Config from YAML files, flags and Python values.

Files and flags are read as text, and each setting's type then decides what the text means. So
`001` stays a name, `no` is not false unless a switch is meant, and `7:1:2` is not a number in base 60.
"""

import dataclasses
import difflib
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import pydantic
import yaml

from wisemae_ray.config.root import Config
from wisemae_ray.config.targets import TargetSettings
from wisemae_ray.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000
_MOST_NESTING = 20
_PRESETS = {name: Path(__file__).with_name(f"{name}.yaml") for name in ("cpu", "robust", "adapt")}
_UNSET = ("", "~", "null", "none")


@dataclasses.dataclass(frozen=True)
class Setting:
    section: type
    field: dataclasses.Field[Any]
    hint: Any

    def accepts(self, kind: type) -> bool:
        options = typing.get_args(self.hint) if typing.get_origin(self.hint) in (typing.Union, types.UnionType) else ()
        return any(kind in (option, typing.get_origin(option)) for option in (self.hint, *options))

    @property
    def takes_many(self) -> bool:
        return self.accepts(list) or self.accepts(tuple)


@cache
def settings_tree(section: type = Config) -> dict[str, Setting]:
    """Return every setting by its dotted name."""
    tree: dict[str, Setting] = {}
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        hint = hints[field.name]
        if hasattr(hint, "__dataclass_fields__"):
            tree |= {f"{field.name}.{name}": setting for name, setting in settings_tree(hint).items()}
        else:
            tree[field.name] = Setting(section, field, hint)
    return tree


def load_config(*sources: ConfigSource, **settings: Any) -> Config:
    """Merge YAML files, mappings, Configs and keywords, in that order: the last word wins.

    Sections are nested (`tiles={"keep": 0.1}`) or dotted (`{"tiles.keep": 0.1}`). The names "cpu", "robust" and
    "adapt" stand for the built-in settings.
    """
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source in (*sources, settings):
        origin = f"{source}: " if isinstance(source, str | os.PathLike) else ""
        if isinstance(source, str):
            source = _PRESETS.get(source, source)
        tree = _read_file(Path(source)) if isinstance(source, str | os.PathLike) else source
        try:
            found = {name: _interpret(name, value) for name, value in flatten(tree)}
        except InputError as error:
            raise InputError(f"{origin}{error}") from None
        values |= found
        origins |= dict.fromkeys(found, origin)

    nested: dict[str, Any] = {}
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    try:
        config: Config = _validator().validate_python(nested)
    except pydantic.ValidationError as error:
        raise InputError(_explain(error.errors()[0], values, origins)) from None
    return config


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, value) from nested settings, and refuse a name that is none."""
    if dataclasses.is_dataclass(tree):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if tree in (None, ""):
        return
    if not isinstance(tree, Mapping):
        raise InputError(f"{prefix.rstrip('.') or 'the file'} must hold settings, one `name: value` a line.")
    for key, value in tree.items():
        name = prefix + str(key)
        if name in settings_tree():
            yield name, value
        elif any(known.startswith(f"{name}.") for known in settings_tree()):
            yield from flatten(value, f"{name}.")
        else:
            raise unknown_setting(name)


def unknown_setting(name: str) -> InputError:
    same_field = [known for known in settings_tree() if known.endswith(f".{name}")]
    close = same_field or difflib.get_close_matches(name, settings_tree(), n=1)
    advice = f"Did you mean {' or '.join(close)}?" if close else "`wisemae COMMAND --help` lists them."
    return InputError(f"{name} is not a setting. {advice}")


@cache
def _validator(name: str = "") -> pydantic.TypeAdapter[Any]:
    """Of one setting, or of them all."""
    return pydantic.TypeAdapter(settings_tree()[name].hint if name else Config)


def _interpret(name: str, value: Any) -> Any:
    """Give text the shape that its setting wants. Pydantic then converts the scalars."""
    setting = settings_tree()[name]
    if isinstance(value, str):
        text = value.strip()
        if text.lower() in _UNSET and setting.accepts(type(None)):
            return None
        if setting.accepts(dict) or (setting.takes_many and text.startswith("[") and text.endswith("]")):
            value = _parse_yaml(text, name) or ({} if setting.accepts(dict) else [])
        elif setting.takes_many and not setting.accepts(str):
            value = re.split(r"[\s,:]+" if setting.accepts(tuple) else r"\s*,\s*", text)
    if name == "sweep.grid":
        listed = {key: items if isinstance(items, list | tuple) else [items] for key, items in flatten(value)}
        return {key: [_typed(key, item) for item in items] for key, items in listed.items()}
    if name == "sweep.variants" and isinstance(value, Mapping):
        return {str(key): {part: _typed(part, item) for part, item in flatten(tree)} for key, tree in value.items()}
    if name == "targets" and isinstance(value, Mapping):  # A name alone is enough.
        return {str(key): own or {} for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [_path_text(item) for item in value]
    return _path_text(value) if setting.accepts(str) or _path_text(value) is value else [_path_text(value)]


def _typed(name: str, value: Any) -> Any:
    try:
        return _validator(name).validate_python(_interpret(name, value))
    except pydantic.ValidationError as error:
        raise InputError(f"{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from None


def _path_text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike) or hasattr(value, "protocol") else value


def _explain(problem: Any, values: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
        return origins.get(message.split()[0], "") + message
    place = [str(part) for part in problem["loc"]]
    if place[0] == "targets" and place[2:]:
        known = ", ".join(field.name for field in dataclasses.fields(TargetSettings))
        return f"{origins.get('targets', '')}{'.'.join(place[:3])}: {problem['msg']}. A target takes {known}."
    name = place[0] if place[0] in values else ".".join(place[:2])
    return f"{origins.get(name, '')}{name} is {values.get(name)!r}. {problem['msg']}."


def _read_file(path: Path) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML file of settings.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB, which no file of settings is. Give the path of a YAML file.")
    if not content.strip():
        raise InputError(f"{path} is empty. Save it again, or leave it out to use the defaults.")
    return _parse_yaml(content, str(path))


class _TextLoader(yaml.BaseLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Count values as aliases repeat them: a few lines can stand for billions."""
        level, count = [node] if isinstance(node, yaml.CollectionNode) else [], 0
        for _ in range(_MOST_NESTING):
            count += sum(len(found.value) for found in level)
            if count > MAX_VALUES:
                raise OverflowError
            items = (item for found in level for item in found.value)
            parts = (part for item in items for part in (item if isinstance(item, tuple) else [item]))
            level = [part for part in parts if isinstance(part, yaml.CollectionNode)]
        if level:
            raise RecursionError
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def _parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(content, Loader=_TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # Text that is copied from a page may hold these, and they look like spaces.
        is_pasted = "\xa0".encode() in (content.encode(errors="replace") if isinstance(content, str) else content)
        remedy = (
            "Replace its no-break spaces with plain ones" if is_pasted else "Write valid YAML, indented with spaces"
        )
        raise InputError(f"{origin}{line}: {error.problem}. {remedy}.") from None
    except (OverflowError, RecursionError):
        raise InputError(
            f"{origin} holds over {MAX_VALUES:,} values, counting what aliases repeat, or nests them over "
            f"{_MOST_NESTING} deep. Give slides as folders or globs, and sweep over fewer values."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: {str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
