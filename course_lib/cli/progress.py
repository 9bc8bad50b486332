"""Grades as tables for people: one learner's by chapter, or a class's by learner."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from course_lib.cli.output import print_table, printable
from course_lib.grading.marks import ONLY_COPY

Row = dict[str, Any]
_SIGNS = {"pass": "✓", "fail": "✗", "error": "!", "todo": "○"}


def print_progress(rows: Sequence[Row]) -> None:
    print_table(
        f"{rows[0]['submission']}: {_passed(rows)} pass.  (✓ pass, ✗ fail, ! error, ○ to do)",
        ["chapter", "exercises", "pass", "next"],
        (
            [
                chapter,
                " ".join(_SIGNS[row["status"]] for row in own),
                _passed(own),
                next((row["function"] for row in own if row["status"] != "pass"), ""),
            ]
            for chapter, own in _grouped(rows, "exercise").items()
        ),
    )
    for file, why in dict.fromkeys((row["file"], row["why"]) for row in rows):
        if file and why != ONLY_COPY:
            print(printable(f"{file} was marked. {why}"))
    wrong = [row for row in rows if row["status"] in ("fail", "error")]
    if wrong:
        print_table(
            "To fix:",
            ["function", "mistake", "why"],
            ([row["function"], row["mistake"], row["message"].split("\n\n")[0]] for row in wrong),
        )


def print_class(rows: Sequence[Row]) -> None:
    def summary(name: str, own: Sequence[Row]) -> list[object]:
        counts = Counter(row["status"] for row in own)
        error = next((row["message"] for row in own if row["status"] == "error"), "")
        cause = next((line for line in error.splitlines() if line.startswith("it raised")), error)
        return [name, *(counts[status] for status in _SIGNS), cause]

    print_table(
        "Exercises, by submission:",
        ["submission", *_SIGNS, "first error"],
        (summary(*group) for group in _grouped(rows, "submission").items()),
    )
    mistakes = Counter((row["function"], row["mistake"]) for row in rows if row["mistake"])
    if mistakes:
        print_table(
            "The commonest mistakes:",
            ["function", "mistake", "submissions"],
            ([*mistake, count] for mistake, count in mistakes.most_common(10)),
        )


def _grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def _passed(rows: Sequence[Row]) -> str:
    return f"{sum(row['status'] == 'pass' for row in rows)} of {len(rows)}"
