"""JSON, one value at a time, so that a long array is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_TOKEN = 16  # a cut this near may have split a number, an escape, or a word such as null


class JsonValues:
    """It raises what `json.loads` would. An error's `lineno` is in the whole text."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at, self._lines_before = pieces, "", 0, 0
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            near_the_cut = len(self._text) - _LONGEST_TOKEN
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > near_the_cut or error.msg.startswith("Unterminated")
                if not may_be_cut or not self._read_more():
                    raise self._error(error.msg, error.pos) from None
            else:
                if end <= near_the_cut or not self._read_more():
                    self._at = end
                    return value

    def items(self) -> Iterator[Any]:
        """The items of the array that comes next."""
        self._pass("[")
        if self.peek() != "]":
            yield self.value()
            while self.peek() == ",":
                self._pass(",")
                yield self.value()
        self._pass("]")

    def _pass(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._error("Expecting ',' delimiter", self._at)
        self._at += 1

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a huge value is parsed only a few times."""
        more: list[str] = []
        wanted = len(self._text) - self._at
        while wanted >= 0 and (piece := next(self._pieces, "")):
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _error(self, message: str, at: int) -> json.JSONDecodeError:
        error = json.JSONDecodeError(message, self._text, at)
        error.lineno += self._lines_before
        return error
