"""The pieces that a page is made of. All text in them is plain text: the template escapes it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
import pandas as pd

MOST_ROWS = 300


class Block:
    @property
    def kind(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Text(Block):
    text: str


@dataclass(frozen=True)
class Alert(Block):
    """Something that limits what the results can be trusted for. The page repeats these at its top."""

    text: str


@dataclass(frozen=True)
class Heading(Block):
    text: str


@dataclass(frozen=True)
class Code(Block):
    text: str


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""  # Shown smaller, such as an interval.
    shade: float = 0.0  # From 0 to 1.


@dataclass(frozen=True)
class Table(Block):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    text_columns: int = 1  # The others hold numbers.


@dataclass(frozen=True)
class Picture(Block):
    source: str  # A data URI.
    title: str
    caption: str = ""


@dataclass(frozen=True)
class Card(Block):
    """A slide, with some close-ups of it."""

    title: str
    caption: str
    source: str | None = None
    strips: Sequence[tuple[str, Sequence[str]]] = ()  # Each a name, and pictures.
    is_wrong: bool = False


@dataclass(frozen=True)
class Gallery(Block):
    cards: Sequence[Card]
    searchable: bool = False


@dataclass(frozen=True)
class Scale(Block):
    low: str
    high: str
    colours: Sequence[str]


@dataclass(frozen=True)
class Row(Block):
    """Blocks side by side."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class Fold(Block):
    """Blocks under a title that opens and closes them."""

    title: str
    blocks: Sequence[Block] = field(default_factory=list)
    aside: str = ""
    is_open: bool = False


def nouns_for(slide_ids: pd.Series) -> tuple[str, str]:
    """Say what the rows of a cohort are, and what they are split by. A tile's ID is its path."""
    are_tiles = slide_ids.str.contains(r"\.\w+$").all() and slide_ids.str.contains("/").any()
    return ("tiles", "groups") if are_tiles else ("slides", "patients")


def data_uri(content: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def jpeg_uri(image: np.ndarray, quality: int = 85) -> str:
    return data_uri(cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes(), "jpeg")


def colour_scale(low: str, high: str, palette: np.ndarray) -> Scale:
    return Scale(low, high, [f"#{colour.tobytes().hex()}" for colour in palette[::17]])


def with_interval(value: float, low: float, high: float, signed: bool = False) -> Cell:
    if pd.isna(value):
        return Cell("–", "a class is lacking")
    form = "+.3f" if signed else ".3f"
    return Cell(format(value, form), "" if pd.isna(low) else f"{low:{form}} to {high:{form}}")


def counts_table(caption: str, corner: str, counts: pd.DataFrame, shaded: bool = False) -> Table:
    """Show a cross-table. Shades are each cell's share of its row."""
    shares = counts.div(counts.sum(axis=1).clip(lower=1e-9), axis=0) * shaded
    rows: list[list[Cell | str]] = [
        [
            str(name),
            *(
                Cell(f"{count:,.1f}".removesuffix(".0"), shade=share)
                for count, share in zip(row, its_shares, strict=True)
            ),
        ]
        for name, row, its_shares in zip(counts.index, counts.to_numpy(), shares.to_numpy(), strict=True)
    ]
    return Table(caption, [corner, *map(str, counts.columns)], rows)


def text_table(caption: str, table: pd.DataFrame) -> Table:
    """Show a table's first rows, with its columns of text to the left."""
    if len(table) > MOST_ROWS:
        caption += f" (the first {MOST_ROWS} of {len(table):,})"
    numbers = table.select_dtypes("number").columns
    shown = table[[*table.columns.difference(numbers, sort=False), *numbers]].head(MOST_ROWS)
    rows = [
        ["" if pd.isna(cell) else f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in shown.itertuples(index=False)
    ]
    return Table(caption, [*map(str, shown.columns)], rows, len(shown.columns) - len(numbers))
