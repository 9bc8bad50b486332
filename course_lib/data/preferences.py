"""Reading a file of preference pairs. docs/your-files.md describes the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, overload

from course_lib.data.chat import Render, as_transcript
from course_lib.data.context import context_of, left_out
from course_lib.data.layouts import (
    FIELDS,
    LAYOUTS,
    RESPONSES,
    MissingColumn,
    Row,
    layout_of,
    texts_of,
)
from course_lib.data.records import Records, open_records
from course_lib.data.report import Report, Skip
from course_lib.data.sheet import column_name, tidied
from course_lib.errors import InputError, notify

NO_VALUE = {"NaN", "nan", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"}


class Pair(NamedTuple):
    """`prompt + chosen` and `prompt + rejected` are the two whole texts."""

    prompt: str
    chosen: str
    rejected: str
    row: int = 0


@dataclass(frozen=True, repr=False)
class Preferences(Sequence[Pair]):
    """A sequence of pairs, with a report of how it was read."""

    pairs: list[Pair]
    report: Report

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> list[Pair]: ...
    def __getitem__(self, index: int | slice) -> Pair | list[Pair]:
        return self.pairs[index]

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return repr(self.report)


def read_preferences(
    path: str | Path,
    *,
    encoding: str | None = None,
    render: Render = as_transcript,
    as_written: bool = False,
) -> Preferences:
    """Pairs from JSON Lines, JSON, CSV or Parquet. A row skipped or cut short gives a Notice.

    `render` turns a list of messages into a prompt, for a model that has a chat template. With
    `as_written`, no space is put between a prompt and its responses, as code needs.
    """
    path = Path(path)
    with open_records(path, FIELDS, encoding) as records:
        preferences = _preferences(path, records, render, as_written)
    preferences.report.announce()
    return preferences


def _preferences(path: Path, records: Records, render: Render, as_written: bool) -> Preferences:
    report, pairs, layouts = Report(str(path), records.unit, "pairs", rows=0), [], {}
    for number, row in records.rows:
        report.rows += 1
        try:
            layout = layout_of(row)
            layouts[layout.name] = True
            cells = _from_sheet(row) if records.kind == "CSV" else row
            sides = layout.sides(cells)
            pair = Pair(*texts_of(sides, context_of(cells), render, as_written), number)
            sides.cut += left_out(cells, pair.prompt, sides.used)
            _check(pair)
        except Skip as reason:
            report.skipped.setdefault(str(reason), []).append(number)
            continue
        except InputError as error:
            hints = _hints(row, records) if isinstance(error, MissingColumn) else ""
            raise InputError(f"{path}, {records.unit} {number}: {error}{hints}") from None
        pairs.append(pair)
        for found, reasons in ((report.cut, sides.cut), (report.noted, sides.noted)):
            for why in reasons:
                found.setdefault(why, []).append(number)
    _note_repeats(pairs, report)
    report.source += f" ({records.kind}; {'; '.join(layouts)})"
    if LAYOUTS[-1].name in layouts and records.ignored:
        notify(
            f"{path}: has no column 'prompt', so each prompt is the start that its two texts "
            f"share. If it is in one of these columns, rename that: {_some(records.ignored)}."
        )
    return Preferences(pairs, report)


def _hints(row: Row, records: Records) -> str:
    hints = f" It also has: {_some(records.ignored)}." if records.ignored else ""
    if not row.keys() & RESPONSES:
        hints += " For prompts alone, use read_prompts, or --prompts."
    return hints


def _from_sheet(row: Row) -> Row:
    if all(column_name(cell) == name for name, cell in row.items()):
        raise Skip("it repeats the header")
    if any(row.get(name, "").strip() in NO_VALUE for name in ("prompt", "chosen", "rejected")):
        raise Skip("a text is NaN, or a spreadsheet's error")
    # After a line break, a response's first spaces are its indentation.
    keep_indent = row.get("prompt", "").endswith(("\n", "\r"))
    return {name: tidied(cell, keep_indent) for name, cell in row.items()}


def _some(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:10])


def _check(pair: Pair) -> None:
    if not pair.chosen.strip() or not pair.rejected.strip():
        raise Skip("a response is empty")
    if pair.chosen == pair.rejected:
        raise Skip("the two responses are the same")


def _note_repeats(pairs: list[Pair], report: Report) -> None:
    """Repeats and contradictions are both kept: under Bradley–Terry, each verdict is evidence."""
    seen = set()
    for prompt, chosen, rejected, row in pairs:
        if (prompt, rejected, chosen) in seen:
            report.noted.setdefault("an earlier row prefers the other response", []).append(row)
        elif (prompt, chosen, rejected) in seen:
            report.noted.setdefault("it repeats an earlier row", []).append(row)
        seen.add((prompt, chosen, rejected))
