"""From a file's bytes to text, which is read a piece at a time and never held whole."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from course_lib.errors import InputError, notify

PIECE = 2**18  # bytes, or characters
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx or .ods, and .xls
_FIX = "save it as UTF-8, or name its encoding, such as cp1251, to the reader."


class Text:
    """In `encoding`, or else in the first of Beautiful Soup's candidates that fits the whole file.

    Its `UnicodeDammit` chooses in the same way, but needs the whole file in memory.
    `lines` and `pieces` each start again from the top, which ends the reading before them.
    """

    def __init__(self, path: Path, file: BinaryIO, encoding: str | None) -> None:
        from bs4.dammit import EncodingDetector  # here, since `course check-gpu` runs without it

        file.seek(0)
        start = file.read(PIECE)
        if start.startswith(_WORKBOOKS):
            raise InputError(f"{path}: is a workbook or a zip file. Save the sheet as CSV UTF-8.")
        detector = EncodingDetector(start, user_encodings=["utf-8", "windows-1252"])
        for used in detector.encodings if encoding is None else [encoding]:
            try:
                self._decode(file, used, has_mark=detector.sniffed_encoding is not None)
                break
            except LookupError:
                raise InputError(f"There is no encoding {used!r}.") from None
            except UnicodeError:
                self._stream.detach()  # or it would close the file
        else:
            raise InputError(f"{path}: is not {encoding or 'UTF-8'}. To read it, {_FIX}")
        if encoding is None and any("\0" in piece for piece in self.pieces()):
            raise InputError(
                f"{path}: holds a NUL character. If it is UTF-16 that is damaged or has no byte "
                f"order mark, {_FIX}"
            )
        if used not in (encoding, "utf-8", detector.sniffed_encoding):
            words = (word for piece in self.pieces() for word in piece.split())
            example = next((word for word in words if not word.isascii()), "")
            notify(
                f"{path}: is not UTF-8, and was read as {used.capitalize()}. If {example[:40]!r} "
                f"or other letters look wrong, {_FIX}"
            )

    def _decode(self, file: BinaryIO, encoding: str, has_mark: bool) -> None:
        """Goes through the whole file once, and raises if the encoding does not fit."""
        if codecs.lookup(encoding).name in ("utf-16", "utf-32") and not has_mark:
            encoding = f"{codecs.lookup(encoding).name}-le"  # as bytes.decode assumes
        self._stream = io.TextIOWrapper(file, encoding, newline="")
        self._stream.seek(0)
        first = self._stream.read(3)  # "ï»¿" is UTF-8's byte order mark, read as Windows-1252
        self._mark = len(first) - len(first.removeprefix("\ufeff").removeprefix("ï»¿"))
        self.most_lines = 1 + sum(map(_line_breaks, self.pieces()))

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


def _line_breaks(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
