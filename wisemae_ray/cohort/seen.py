"""The slides that an encoder or a model has learnt from.

A workspace lists them by name. A folder that is meant for sharing holds salted hashes of their files, by which a slide
can be recognised and nobody can be named.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.overlap import shared_people
from wisemae_ray.workspace.files import json_bytes, read_json, read_table, update_bytes, write_json, write_table
from wisemae_ray.workspace.keys import digest

HASHES_FILE = "training_files.json"
SaltedHashes = Mapping[str, Sequence[str]]  # By salt.
_AND_OTHERS = "and others unknown"  # In the place of a salt.
_COLUMNS = ["slide_id", "patient", "content"]


def salted_hashes(contents: Iterable[str]) -> dict[str, list[str]]:
    """The salt follows from all the files, so it is the same on a rerun and cannot be guessed."""
    distinct = sorted(set(contents))
    salt = digest(distinct)
    return {salt: sorted(_hash(salt, content) for content in distinct)} if distinct else {}


def _hash(salt: str, content: str) -> str:
    return hashlib.sha256(f"{salt}/{content}".encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Seen:
    slides: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=_COLUMNS))
    unnamed: SaltedHashes = field(default_factory=dict)
    is_unknown: bool = False  # It was trained on slides, and nothing says on which.

    @classmethod
    def read(cls, table: UPath | None, folder: UPath) -> Self:
        """Take what there is of a table of slides and of a folder's hashes."""
        hashes = read_json(folder / HASHES_FILE) if (folder / HASHES_FILE).exists() else {}
        is_partial = hashes.pop(_AND_OTHERS, None) is not None
        if table and table.exists():
            return cls(read_table(table, _COLUMNS)[_COLUMNS], hashes, is_partial)
        return cls(unnamed=hashes, is_unknown=is_partial or not hashes)

    @classmethod
    def of_encoder(cls, model: UPath) -> Self:
        """`model` is a timm folder, which may still lie in the result of `pretrain`."""
        return cls.read(model.parent / "slides.csv" if model.name == "model" else None, model)

    def write(self, table: UPath) -> None:
        """The table comes last, so that it is never read without the rest."""
        if (hashes := self._marked(self.unnamed)) and not (table.parent / HASHES_FILE).exists():
            write_json(table.parent / HASHES_FILE, hashes)
        write_table(table, self.slides)

    def write_for_encoder(self, model: UPath) -> None:
        update_bytes(model / HASHES_FILE, json_bytes(self._marked(self.hashes())))

    def _marked(self, hashes: SaltedHashes) -> SaltedHashes:
        return {**hashes, _AND_OTHERS: []} if self.is_unknown else hashes

    def __bool__(self) -> bool:
        return bool(len(self.slides) or self.unnamed or self.is_unknown)

    def __or__(self, other: "Seen") -> "Seen":
        slides = pd.concat([self.slides, other.slides], ignore_index=True)
        return Seen(slides, {**self.unnamed, **other.unnamed}, self.is_unknown or other.is_unknown)

    def hashes(self) -> dict[str, Sequence[str]]:
        return {**self.unnamed, **salted_hashes(self.slides["content"].dropna())}

    def among(self, rows: pd.DataFrame) -> pd.Series:
        """Mark a cohort's rows (slide_id, patient, content) of which the file, or any of the patient, was seen."""
        known = {salt: set(hashes) for salt, hashes in self.unnamed.items()}
        is_hashed = [any(_hash(salt, content) in known[salt] for salt in known) for content in rows["content"]]
        listed = pd.concat([self.slides, rows.loc[is_hashed, _COLUMNS]])
        if listed.empty:
            return pd.Series(False, index=rows.index)
        return rows["patient"].isin(rows["patient"][shared_people(rows, listed)])
