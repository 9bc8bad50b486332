"""From a file's bytes to text, which is read a piece at a time and never held whole."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from course_lib.errors import InputError, notify

PIECE = 2**18  # bytes, or characters
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx or .ods, and .xls
# Western text has a few accents among plain letters. Other alphabets, read as it, come in runs.
_NOT_WESTERN = re.compile(r"Ã[\xa0-\xbf]|â€|[À-ÿ]{4}|[\x80-\x9f\ufffd]|[a-z][¹³¿][a-z]")
_MEND = "Save it as UTF-8, or name its encoding, such as cp1251, to the reader."


class Text:
    """UTF-8, or what a byte order mark says, or else Windows-1252 with a notice.

    `lines` and `pieces` each start again from the top, which ends the reading before them.
    """

    def __init__(self, path: Path, file: BinaryIO, encoding: str | None) -> None:
        self._path = path
        file.seek(0)
        start = file.read(4)
        if start.startswith(_WORKBOOKS):
            raise InputError(f"{path}: is a workbook or a zip file. Save the sheet as CSV UTF-8.")
        used = _encoding_of(file) if encoding is None else encoding
        try:
            if codecs.lookup(used).name == "utf-16" and start[:2] not in (b"\xff\xfe", b"\xfe\xff"):
                used = "utf-16-le"  # as bytes.decode has it; a stream would demand the mark
            # In a guess at Windows-1252, `_check_guess` names the line of a byte that is no letter.
            errors = "strict" if encoding or used.startswith("utf") else "replace"
            self._stream = io.TextIOWrapper(file, used, errors, newline="")
        except LookupError:
            raise InputError(f"There is no encoding {encoding!r}.") from None
        try:
            self._stream.seek(0)
            first = self._stream.read(3)
            self._mark = 3 if first == "ï»¿" else int(first.startswith("\ufeff"))
            self.most_lines = 1 + sum(map(_line_breaks, self.pieces()))
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise InputError(f"{path}: is not {encoding or used} ({reason}).") from None
        if encoding is None:
            self._check_guess(used)

    def lines(self) -> Iterator[str]:
        """Each with its own line break."""
        self._stream.seek(0)
        self._stream.read(self._mark)
        return self._stream

    def pieces(self) -> Iterator[str]:
        self.lines()
        return iter(partial(self._stream.read, PIECE), "")

    def close(self) -> None:
        self._stream.close()

    def _check_guess(self, used: str) -> None:
        if any("\0" in piece for piece in self.pieces()):
            raise InputError(
                f"{self._path}: is not text, or is UTF-16 with no byte order mark. {_MEND}"
            )
        if used.startswith("utf"):
            return
        for number, line in enumerate(self.lines(), start=1):
            if not line.isascii() and (used != "windows-1252" or _NOT_WESTERN.search(line)):
                raise InputError(
                    f"{self._path}, line {number}: is neither all UTF-8 nor Western European "
                    f"Windows text, so its encoding is unclear. {_MEND}"
                )
        notify(
            f"{self._path}: is not UTF-8, and was read as Windows-1252. If its letters look wrong, "
            "save it as UTF-8."
        )


def _encoding_of(file: BinaryIO) -> str:
    """What the library says of the first piece that it does not take for UTF-8."""
    from bs4.dammit import UnicodeDammit  # here, since `course check-gpu` runs without it

    file.seek(0)
    while piece := bytearray(file.read(PIECE)):
        # To a place that is inside no character of UTF-8, UTF-16 or UTF-32.
        while not piece[-2:].isascii() and (more := file.read(4)):
            piece += more
        decoded = UnicodeDammit(bytes(piece), user_encodings=["utf-8", "windows-1252"])
        if decoded.original_encoding not in ("utf-8", None):
            return str(decoded.original_encoding)
    return "utf-8"


def _line_breaks(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
