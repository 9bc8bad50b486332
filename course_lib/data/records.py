"""The rows of a file of JSON Lines, one JSON array, CSV or Parquet, told apart by their content."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from course_lib.data.sheet import Sheet, column_name
from course_lib.data.text import decode
from course_lib.errors import InputError
from course_lib.files import read_at_most, read_bytes

MAX_BYTES = 500_000_000  # after unpacking
MAX_ROWS = 1_000_000
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*["{\[\]])')


@dataclass(frozen=True)
class Records:
    """`unit` is what a row's number counts: lines, or items."""

    kind: str
    unit: str
    rows: list[tuple[int, Any]]
    ignored: list[str]  # the other fields of the first row


def read_records(
    path: Path,
    known: Collection[str],
    encoding: str | None,
    lines_ok: bool = False,
    beside: Collection[str] = (),
) -> Records:
    """A row is a dict with the `known` fields that it has, or whatever else the JSON held.

    Fields `beside` those are kept too, but do not make a line a header.
    """
    headings, known = known, {*known, *beside}
    data = _unpacked(path, read_bytes(path, MAX_BYTES))
    if data.startswith(b"PAR1"):
        return _limited(path, "Parquet", "row", _parquet(path, data, known), known)
    text = decode(path, data, encoding)
    if not text.strip():
        raise InputError(f"{path}: is empty.")
    suffix = Path(path.name.removesuffix(".gz")).suffix.lower()
    if lines_ok and suffix in (".txt", "") and not _starts_with_header(text, headings):
        return _limited(path, "text", "line", _lines(text), known)
    if _LOOKS_LIKE_JSON.match(text) or suffix in (".json", ".jsonl", ".ndjson"):
        return _json(path, text, known)
    sheet = Sheet(path, text, headings)
    names = [name for name in sheet.columns if name in known]
    if not set(names) & set(headings):
        raise InputError(
            f"{path}, line {sheet.header_line}: the column 'prompt' is missing. The header must "
            "name the columns, separated by commas, semicolons or tabs."
        )
    rows = ((line, dict(zip(names, cells, strict=True))) for line, cells in sheet.rows(names))
    ignored = [name for name in sheet.columns if name and name not in known]
    return replace(_limited(path, "CSV", "line", rows, known), ignored=ignored)


def _starts_with_header(text: str, headings: Collection[str]) -> bool:
    """Of several columns. "text, she said" is a prompt, so commas count only among single words."""
    _, line = next(_lines(text))
    cells = line.split("\t") if "\t" in line or " " in line else re.split("[,;]", line)
    return len(cells) > 1 and any(column_name(cell.strip('"')) in headings for cell in cells)


def _limited(
    path: Path, kind: str, unit: str, rows: Iterable[tuple[int, Any]], known: Collection[str]
) -> Records:
    kept = list(itertools.islice(rows, MAX_ROWS + 1))
    _check_count(path, len(kept))
    if not kept:
        raise InputError(f"{path}: has no rows.")
    first = kept[0][1]
    ignored = (
        [key for key in first if column_name(key) not in known] if isinstance(first, dict) else []
    )
    names = set(known)
    return Records(
        kind, unit, [(number, _known_fields(row, names)) for number, row in kept], ignored
    )


def _check_count(path: Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path}: has more than the limit of {MAX_ROWS:,} rows. Split it.")


def _known_fields(row: Any, known: set[str]) -> Any:
    if not isinstance(row, dict) or row.keys() <= known:
        return row
    return {name: value for key, value in row.items() if (name := column_name(key)) in known}


def _unpacked(path: Path, data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        data = read_at_most(gzip.GzipFile(fileobj=io.BytesIO(data)), MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: is a damaged gzip file ({error}).") from None
    _check_unpacked_size(path, len(data))
    return data


def _check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: unpacks to more than the limit of {MAX_BYTES // 10**6} MB.")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines, which also breaks at characters that may stand inside a JSON string.
    lines = enumerate(io.StringIO(text, newline=None), start=1)
    return ((number, line.removesuffix("\n")) for number, line in lines if line.strip())


def _json(path: Path, text: str, known: Collection[str]) -> Records:
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise _not_json(path, error.lineno, error.msg) from None
        _check_count(path, sum(1 for _ in itertools.islice(_lines(text), MAX_ROWS + 1)))
        rows = ((number, _json_line(path, number, line)) for number, line in _lines(text))
        return _limited(path, "JSON Lines", "line", rows, known)
    except (RecursionError, ValueError) as error:
        raise _not_json(path, 1, str(error)) from None
    if (
        isinstance(whole, dict)
        and whole
        and all(isinstance(v, dict) and "0" in v for v in whole.values())
    ):
        raise InputError(f'{path}: is stored by column. In pandas, save it with orient="records".')
    return _limited(
        path, "JSON", "item", enumerate(whole if isinstance(whole, list) else [whole], 1), known
    )


def _json_line(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (RecursionError, ValueError) as error:
        raise _not_json(path, number, getattr(error, "msg", str(error))) from None


def _not_json(path: Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: is not valid JSON ({cause}).")


def _parquet(path: Path, data: bytes, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        file, size, number = pyarrow.parquet.ParquetFile(io.BytesIO(data)), 0, 0
        _check_count(path, file.metadata.num_rows)
        names = file.schema_arrow.names
        columns = [name for name in names if column_name(name) in known]
        for batch in file.iter_batches(256, columns=columns or None):
            size += batch.nbytes
            _check_unpacked_size(path, size)
            yield from enumerate(
                (dict.fromkeys(names) | row for row in batch.to_pylist()), start=number + 1
            )
            number += len(batch)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: is a damaged Parquet file ({error}).") from None
