"""Delimited text as spreadsheets save it: any of three delimiters, and perhaps a title on top."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from course_lib.errors import InputError

DELIMITERS = ",;\t"
ROWS_ABOVE_HEADER = 50
MAX_CHARACTERS = 1_000_000  # in one cell
# A whole quoted cell; or else a line that only starts with a quotation, as in: "Hello," she said
_SPEECH_OR_CELL = re.compile(
    r'(?<![^\r\n]) *(?:"(?:[^"]|"")*+" *(?=[\t\r\n]|\Z)|(?P<speech>"[^"\r\n]*+"[^\r\n]+))'
)


def _quoted(found: re.Match[str]) -> str:
    speech = found["speech"]
    return found[0] if speech is None else '"' + speech.replace('"', '""') + '"'


def column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


class Sheet:
    """The header is the early row that names the most of the `known` columns."""

    def __init__(self, path: Path, text: str, known: Collection[str]) -> None:
        self._path, self._text = path, text
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        headers = [
            (delimiter, *row) for delimiter in DELIMITERS for row in self._early_rows(delimiter)
        ]
        if not headers:
            raise InputError(f"{path}: is empty.")
        self.delimiter, self._offset, self.header_line, self.columns = max(
            headers, key=lambda found: len(set(found[3]) & set(known))
        )
        if len(self.columns) == 1:
            self.delimiter = "\t"  # a list has no use for commas, so they are part of its text
        for name in known:
            if self.columns.count(name) > 1:
                raise InputError(
                    f"{path}, line {self.header_line}: the column {name!r} appears twice."
                )

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.columns:
                raise InputError(
                    f"{self._path}, line {self.header_line}: the column {name!r} is missing. A "
                    f"header must name {', '.join(names)}, separated by commas, semicolons or tabs."
                )

    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        """The line on which each filled row starts, and its cells in the columns named."""
        text = self._text[self._offset :]
        if len(self.columns) == 1:
            text = _SPEECH_OR_CELL.sub(_quoted, text)
        reader = self._reader(text, self.delimiter)
        places = [self.columns.index(name) for name in names]
        # Among commas, a cell under no heading is more likely a number or a text that was split.
        named = max(i for i, name in enumerate(self.columns) if name) + 1
        width = named if self.delimiter == "," else len(self.columns)
        least = named if self.delimiter == "," else max(places, default=0) + 1
        line = self.header_line + 1
        try:
            for row in reader:
                if "".join(row).strip():
                    if len(row) < least or "".join(row[width:]).strip():
                        raise InputError(
                            f"{self._path}, line {line}: has {len(row)} cells where the header has "
                            f"{width}. A cell with {self.delimiter!r} in it needs double quotes "
                            "round it."
                        )
                    yield line, [row[place] for place in places]
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self._path}, line {line}: is not valid CSV ({error}).") from None

    def _early_rows(self, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
        """Each filled line's end, number and cells. Read singly, since a title may hold a quote."""
        lines = enumerate(re.finditer(r"[^\r\n]*(?:\r\n|\r|\n|$)", self._text), start=1)
        filled = ((number, line) for number, line in lines if line[0].strip(DELIMITERS + " \r\n"))
        for number, line in itertools.islice(filled, ROWS_ABOVE_HEADER):
            cells = next(
                csv.reader([line[0][:100_000]], delimiter=delimiter, skipinitialspace=True)
            )
            yield line.end(), number, [column_name(cell) for cell in cells]

    @staticmethod
    def _reader(text: str, delimiter: str) -> Any:
        return csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=True
        )
