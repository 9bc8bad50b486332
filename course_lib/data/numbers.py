"""Numbers as a spreadsheet writes them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Iterable

from course_lib.errors import InputError

_SPACES = str.maketrans("−", "-", "\u00a0\u202f")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}%?")  # 1.234 is about one, or about a thousand
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?%?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?%?"),
}
_NAMES = {".": "point", ",": "comma"}


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark of the first number that can be read only one way, or None if there is none."""
    for cell in cells:
        cell = cell.strip().translate(_SPACES)
        marks = [c for c in cell if c in ".,"]
        if marks and not _EITHER.fullmatch(cell) and marks.count(marks[-1]) == 1:
            return marks[-1]
    return "." if delimiter == "," else None


def number(column: str, cell: str, mark: str | None) -> float:
    text = cell.strip().translate(_SPACES)
    if _EITHER.fullmatch(text) and (mark is None or mark not in text):
        # Even beside other decimals, one odd cell is as likely a slip as a thousand.
        raise InputError(
            f"the {column} {cell.strip()!r} could be a decimal or a number of thousands. Write it "
            "with no thousands separator, or with four decimals."
        )
    mark = mark or "."
    other = "," if mark == "." else "."
    if other in text and not _GROUPED[mark].fullmatch(text):
        raise InputError(
            f"the {column} {cell.strip()!r} is not a number with a decimal {_NAMES[mark]}, as the "
            "file's others are."
        )
    try:
        value = float(text.replace(other, "").replace(mark, ".").removesuffix("%"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"the {column} {cell.strip()!r} is not a finite number, written like 0{mark}25."
        )
    return value / 100 if text.endswith("%") else value
