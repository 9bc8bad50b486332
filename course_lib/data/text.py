"""From a file's bytes to text."""

import codecs
import re
from pathlib import Path

from course_lib.errors import InputError, notify

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx or .ods, and .xls
# Western text has a few accents among plain letters. Other alphabets, read as it, come in runs.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[\x80-\x9f\ufffd]|[a-z][¹³¿][a-z]")
_MEND = "Save it as UTF-8, or name its encoding, such as cp1251, to the reader."


def decode(path: Path, data: bytes, encoding: str | None) -> str:
    """UTF-8, or what a byte order mark says, or else Windows-1252 with a notice."""
    from bs4.dammit import UnicodeDammit  # here, since `course check-gpu` runs without it

    if data.startswith(_WORKBOOKS):
        raise InputError(f"{path}: is a workbook or a zip file. Save the sheet as CSV UTF-8.")
    if encoding is not None:
        return _decode_as(path, data, encoding)
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf"
    if "\0" in text:
        raise InputError(f"{path}: is not text, or is UTF-16 with no byte order mark. {_MEND}")
    if not used.startswith("utf"):
        is_damaged_utf8 = re.search("Ã[\xa0-\xbf]|â€", text)
        if (
            odd := is_damaged_utf8
            or _NOT_WESTERN.search(text)
            or (used != "windows-1252" and re.search(r"[^\0-\x7f]", text))
        ):
            line = text.count("\n", 0, odd.start()) + 1
            raise InputError(
                f"{path}, line {line}: is neither all UTF-8 nor Western European Windows text, so "
                f"its encoding is unclear. {_MEND}"
            )
        notify(
            f"{path}: is not UTF-8, and was read as Windows-1252. If its letters look wrong, save "
            "it as UTF-8."
        )
    return text


def _decode_as(path: Path, data: bytes, encoding: str) -> str:
    try:
        return codecs.decode(data, encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"There is no encoding {encoding!r}.") from None
    except UnicodeError as error:
        raise InputError(f"{path}: is not {encoding} ({error}).") from None
