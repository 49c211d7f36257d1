"""Which slides a name in a table, or a pattern in the settings, refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from posixpath import splitext

from upath import UPath

from wisemae_ray.cohort.barcodes import barcode_patient
from wisemae_ray.cohort.cells import fold_case, tidy
from wisemae_ray.cohort.discovery import FEATURE_SUFFIXES, SLIDE_SUFFIXES, UNSUPPORTED_SUFFIXES
from wisemae_ray.errors import InputError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"})
_SUFFIXES = SLIDE_SUFFIXES | UNSUPPORTED_SUFFIXES | FEATURE_SUFFIXES | IMAGE_SUFFIXES


class SlideIndex:
    def __init__(self, slide_ids: Iterable[str]) -> None:
        self.ids = list(slide_ids)
        self._ids = set(self.ids)

    def exact(self, name: str) -> str | None:
        """Find a slide by its ID, its file name, or a path to it."""
        if name in self._ids:
            return name
        if (stem := _without_suffix(name)) == name:
            return None
        if stem in self._ids:
            return stem
        parts = name.replace("\\", "/").split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((form for tail in tails for form in (tail, splitext(tail)[0]) if form in self._ids), None)

    def near(self, name: str) -> list[str]:
        """Find slides by a shorter or longer barcode, or by a name that lost its case or leading zeros."""
        key = _loose_key(name)
        if patient := barcode_patient(name):
            return [
                slide_id
                for slide_id, its_key in self._by_barcode.get(patient, ())
                if key.startswith(f"{its_key}.") or re.match(rf"{re.escape(key)}(?!\d)", its_key)
            ]
        alike = self._by_loose_key.get(key, [])
        return alike if len(alike) == 1 else []

    def knows(self, cell: str) -> bool:
        name = tidy(cell)
        return bool(name and (self.exact(name) or self.near(name)))

    def begins_an_id(self, cell: str) -> bool:
        """Whether this could be a patient after whom slides are named. Words without a digit are likelier headers."""
        return any(map(str.isdigit, cell)) and patient_key(tidy(cell)) in self._beginnings

    def match(self, names: Sequence[str]) -> list[list[str]]:
        """Return the slides of each name. A slide that one name gives exactly is near to no other."""
        exact = [self.exact(name) for name in names]
        taken = set(exact)
        return [
            [found] if found else [slide_id for slide_id in self.near(name) if slide_id not in taken]
            for name, found in zip(names, exact, strict=True)
        ]

    @cached_property
    def _beginnings(self) -> set[str]:
        return {beginning for slide_id in self.ids for beginning in _beginnings_of(slide_id)}

    @cached_property
    def _by_loose_key(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for slide_id in self.ids:
            index[_loose_key(slide_id)].append(slide_id)
        return index

    @cached_property
    def _by_barcode(self) -> dict[str, list[tuple[str, str]]]:
        index = defaultdict(list)
        for slide_id in self.ids:
            if patient := barcode_patient(slide_id):
                index[patient].append((slide_id, _loose_key(slide_id)))
        return index


def patient_key(patient: str) -> str:
    """Give one key to a patient's ID and to what a spreadsheet or a typist makes of it."""
    return re.sub(r"^0+(?=\d)", "", fold_case(patient))


def patient_in_name(slide_id: str, patient_keys: Container[str]) -> str | None:
    """Return the longest patient key that the slide's ID begins with: P1 for P1_A, but not for P12."""
    return next((key for key in _beginnings_of(slide_id) if key in patient_keys), None)


def _beginnings_of(slide_id: str) -> list[str]:
    name = patient_key(slide_id)
    return [name, *reversed([name[: separator.start()] for separator in re.finditer(r"(?<=.)[\W_]", name)])]


def search_paths(setting: str, pattern: str, paths: Mapping[str, UPath]) -> dict[str, re.Match[str]]:
    """Match a pattern against each file's name or, failing that, its path.

    A match within the folder that all slides share does not count: /data/tumor_study says nothing about a slide.
    """
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{setting} is {pattern!r}, which is not a regular expression: {error}.") from error
    texts = {slide_id: str(path).replace(os.sep, "/") for slide_id, path in paths.items()}
    first, last = min(texts.values()).split("/")[:-1], max(texts.values()).split("/")[:-1]
    shared = sum(
        len(name) + 1 for name, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    )

    def search(text: str) -> re.Match[str] | None:
        within = regex.search(text.rpartition("/")[2]) or regex.search(text[shared:])
        return within or next((found for found in regex.finditer(text) if found.end() > shared), None)

    matches = {slide_id: found for slide_id, text in texts.items() if (found := search(text))}
    if not matches:
        raise InputError(f"{setting} is {pattern!r}, which matches no slide. The first is {min(texts.values())}.")
    return matches


def _without_suffix(name: str) -> str:
    stem, suffix = splitext(name)
    return stem if suffix.lower() in _SUFFIXES else name


def _loose_key(name: str) -> str:
    stem = _without_suffix(name)
    key = fold_case(tidy(stem if stem == name else re.split(r"[/\\]", stem)[-1])).removesuffix(".ome")
    return str(int(number[1])) if (number := re.fullmatch(r"([0-9]{1,99})(\.0)?", key)) else key
