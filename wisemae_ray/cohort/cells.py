"""What a table's cell means, however it was typed."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from wisemae_ray.errors import InputError

# "None" is not here: it is a class in CAMELYON16. Nor is "-", which stands against "+".
_BLANKS = frozenset(
    {"", "na", "n/a", "nan", "null", "<na>", "?", "--", "'--", "unknown", "not reported"}
    | {"[not available]", "[not applicable]", "[not evaluated]", "[unknown]", "[discrepancy]", "[pending]"}  # TCGA's.
)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\u200b\ufeff]")
_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "tune"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}


def tidy(cell: str) -> str:
    if cell.isascii() and cell.isprintable() and "  " not in cell:
        return cell.strip()
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).split())


def text_or_none(cell: str) -> str | None:
    text = tidy(cell)
    if text.lower() in _BLANKS or _SPREADSHEET_ERROR.fullmatch(text):
        return None
    # pandas writes 1 as 1.0 in a column that has a gap.
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdigit() else text


def fold_case(text: str) -> str:
    """Give spellings of one word the same key: Tumor, tumor and "tumor."."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def usual_spellings(values: Iterable[str | None]) -> dict[str, str]:
    """Map each word's key to its most frequent spelling."""
    counts = Counter(value for value in values if value is not None)
    rarest_first = sorted(counts, key=lambda value: (counts[value], value.isascii(), -len(value), value))
    return {fold_case(value): value for value in rarest_first}


def split_named(cell: str) -> str | None:
    return _SPLIT_OF.get(fold_case(tidy(cell)))


def parse_split(text: str, where: str) -> str:
    if split := split_named(text):
        return split
    raise InputError(f"{where}: the split is {text!r}, but must be train, val or test.")


def mpp_or_none(text: str) -> float | None:
    # No slide has a thousand microns to a pixel, so a comma can only be the decimal mark.
    number = re.sub(r"\s*[μu]m(/(px|pixel))?$", "", fold_case(text)).replace(",", ".")
    try:
        mpp = float(number)
    except ValueError:
        return None
    return mpp if math.isfinite(mpp) and mpp > 0 else None


def parse_mpp(text: str, where: str) -> float:
    if mpp := mpp_or_none(text):
        return mpp
    raise InputError(f"{where}: the mpp is {text!r}, but must be microns per pixel, such as 0.25, or blank.")
