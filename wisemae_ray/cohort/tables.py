"""A sheet whose columns have roles, and whose rows have slides."""

import shlex
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from wisemae_ray.cohort.cells import ids_in, labels_in, text_or_none, tidy, value_or_none
from wisemae_ray.cohort.headers import Topic, topic_of
from wisemae_ray.cohort.sheets import Sheet
from wisemae_ray.console import some

ABSENT = "absent"  # In place of a column's name: the table has no such column.
_ROLE_WORDS = {"slide": "slides", "case": "cases", "patient": "patients", "label": "labels", "site": "sites"}
_ROLE_WORDS |= {"time": "times", "event": "events", "censored": "censoring", "variable": "clinical variables"}
_MOST_NAMED = 12
OUTCOMES = ("label", "time", "event", "censored")


def sort_of(role: str) -> str:
    """A role that several columns may have is followed by a name, as in `time:survival` and `variable:age`."""
    return role.partition(":")[0]


@dataclass(kw_only=True)
class Table:
    body: Sheet
    header: list[str]  # Empty if there is none.
    alias: str | None = None
    """What a setting calls it: nothing if it is the only table. None if no setting reaches it, as with a split file."""
    columns: dict[str, int] = field(default_factory=dict)
    """By role. A row is about its "slide", or else its "case" (any group of slides), or else its "patient"."""
    chosen: dict[str, str] = field(default_factory=dict)  # The user's settings that hold here, by role.
    matches: list[list[str]] = field(default_factory=list)  # The slides of each row.
    _cells: dict[int, list[str]] = field(default_factory=dict)
    _ids: dict[int, list[str | None]] = field(default_factory=dict)

    def cells(self, at: int) -> list[str]:
        if at not in self._cells:
            self._cells[at] = [tidy(row[at]) for row in self.body.rows]
        return self._cells[at]

    def ids(self, at: int) -> list[str | None]:
        if at not in self._ids:
            self._ids[at] = ids_in(self.cells(at))
        return self._ids[at]

    def values(self, role: str) -> list[str | None]:
        if role not in self.columns:
            return [None] * len(self.body.rows)
        cells = self.cells(self.columns[role])
        if sort_of(role) == "label":
            return labels_in(cells)
        if role == "patient":
            return self.ids(self.columns[role])
        return list(map(text_or_none if role == "fold" else value_or_none, cells))

    @property
    def key_role(self) -> str:
        return next(role for role in ("slide", "case", "patient") if role in self.columns)

    def names(self) -> list[str]:
        """Return the slide, case or patient that each row is about."""
        return self.cells(self.columns[self.key_role])

    def by_slide(self, values: list[str | None]) -> dict[str, str]:
        return {name: value for slides, value in zip(self.matches, values, strict=True) if value for name in slides}

    def topic(self, at: int) -> Topic:
        topic = topic_of(self.header[at]) if self.header else "unknown"
        is_chosen = "patient" in self.chosen and at == self.columns.get("patient")
        return "person" if is_chosen and topic != "slide" else topic

    def unused(self) -> list[int]:
        return [at for at in range(len(self.body.rows[0])) if at not in self.columns.values()]

    def where(self, row: int) -> str:
        return f"{self.body.name}, row {self.body.numbers[row]}"

    def column_name(self, at: int) -> str:
        return repr(self.header[at]) if self.header and self.header[at] else str(at + 1)

    def flag(self, role: str, at: int | None) -> str:
        """Write the setting that gives a column this role, or that says there is none."""
        if self.alias is None:
            if at is None:
                return f"another header to the {role} column"
            return f"the header {role!r} to column {self.column_name(at)} alone"
        is_unique = at is not None and self.header and self.header[at] and self.header.count(self.header[at]) == 1
        name = ABSENT if at is None else self.header[at] if is_unique else str(at + 1)
        return f"--{sort_of(role)}_column {shlex.quote(f'{self.alias}:{name}' if self.alias else name)}"

    def describe_roles(self) -> str:
        roles = [role for role in dict.fromkeys([*_ROLE_WORDS, *self.columns]) if role in self.columns]
        names: dict[str, list[str]] = {}
        for role in roles:
            names.setdefault(sort_of(role), []).append(self.column_name(self.columns[role]))
        taken = [
            f"{_ROLE_WORDS.get(sort, sort)} from "
            + (f"columns ({some(own, _MOST_NAMED)})" if own[1:] else f"column {own[0]}")
            for sort, own in names.items()
        ]
        return f"{self.body.name}: {', '.join(taken)}{'' if 'patient' in roles else '; no patient column'}."

    def describe_columns(self, wanted: str = "") -> str:
        named = [name for name in self.header if name]
        if len(named) > _MOST_NAMED:  # Those most like the wanted one must not be cut off.
            named.sort(key=lambda name: -SequenceMatcher(None, name.lower(), wanted.lower()).ratio())
        return f"Its columns are {some(named, _MOST_NAMED)}" if named else "It has no header"
