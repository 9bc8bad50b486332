"""A submission's rows: each exercise's result, with the file that was marked and why."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from course_lib.grading.exercise import Result
from course_lib.grading.submission import MOST_COPIES, Submission
from course_lib.grading.supervisor import Limits, grade_submission

ONLY_COPY = "It is the only notebook for these exercises."


def marks_of(submission: Submission, limits: Limits) -> list[dict[str, Any]]:
    rows = []
    for name, results in grade_submission(submission, limits).items():
        copies = {submission.notebooks[name]: results}
        for rival in submission.rivals.get(name, ()):
            copies[rival] = grade_submission(Submission(rival, {name: rival}), limits)[name]
        best = max(copies, key=lambda path: _passes(copies[path]))
        why = _why(best, copies, submission.passed_over.get(name, []))
        where = {"submission": str(submission.path), "exercise": name}
        rows += [
            where | asdict(result) | {"file": best and str(best), "why": why}
            for result in copies[best]
        ]
    return rows


def _passes(results: list[Result]) -> int:
    return sum(result.status == "pass" for result in results)


def _why(
    best: Path | None, copies: dict[Path | None, list[Result]], passed_over: list[Path]
) -> str:
    if best is None:
        return "No notebook for these exercises could be read."
    sentences = [
        f"It passes {_passes(copies[best])}, and {path} passes {_passes(results)}."
        for path, results in copies.items()
        if path != best
    ]
    why_not = f"only {MOST_COPIES} copies are" if len(copies) == MOST_COPIES else "it is blank"
    sentences += [f"{path} was not graded, since {why_not}." for path in passed_over]
    return " ".join(sentences) or ONLY_COPY
