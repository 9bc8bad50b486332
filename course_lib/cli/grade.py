"""`course grade`"""

import csv
import io
import os
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tqdm import tqdm

from course_lib.cli.output import print_json
from course_lib.cli.progress import Row, print_class, print_progress
from course_lib.core.settings import check_count, check_positive
from course_lib.errors import InputError, notify
from course_lib.files import FORMULA_STARTS, require_new, write_whole
from course_lib.grading.archives import Scratch
from course_lib.grading.marks import marks_of
from course_lib.grading.submission import Submission, members_of, open_submission
from course_lib.grading.supervisor import Limits

COLUMNS = ["submission", "exercise", "function", "status", "mistake", "message", "file", "why"]


def run(arguments: Namespace) -> int:
    if arguments.csv:
        require_new([arguments.csv])
    limits = Limits(
        check_positive("--seconds", arguments.seconds), check_positive("--gib", arguments.gib)
    )
    jobs = min(4, os.cpu_count() or 1) if arguments.jobs is None else arguments.jobs
    check_count("--jobs", jobs)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Scratch(Path(folder))
        submissions = _open(arguments, scratch)
        is_class = len(submissions) > 1 or arguments.folder
        if submissions[0].problem and not is_class:
            raise InputError(scratch.shown(submissions[0].problem))
        if not is_class and any(submissions[0].rivals.values()):
            notify("This is graded as one learner's work. For a class's, use --class.")
        rows = [
            {key: value and scratch.shown(value) for key, value in row.items()}
            for row in _grade(submissions, limits, jobs)
        ]
    try:
        if arguments.csv:
            _write_csv(arguments.csv, rows)
    finally:  # a full disk must not cost the marks
        if arguments.json:
            print_json({"results": rows})
        else:
            (print_class if is_class else print_progress)(rows)
    return 0 if all(row["status"] == "pass" for row in rows) else 1


def _open(arguments: Namespace, scratch: Scratch) -> list[Submission]:
    paths = [*arguments.paths, *(members_of(arguments.folder, scratch) if arguments.folder else ())]
    if not paths:  # from the course's folder, or from one inside it
        places = (Path("exercises"), Path("../exercises"))
        paths = [next((place for place in places if place.is_dir()), places[0])]
    with warnings.catch_warnings(record=True) as notices:
        submissions = [open_submission(path, scratch) for path in dict.fromkeys(paths)]
    for notice in notices:
        notify(scratch.shown(notice.message))
    return submissions


def _grade(submissions: Sequence[Submission], limits: Limits, jobs: int) -> list[Row]:
    rows_of = partial(marks_of, limits=limits)
    with ThreadPoolExecutor(jobs) as pool:
        try:
            graded = tqdm(pool.map(rows_of, submissions), "Grading", len(submissions), leave=False)
            return [row for rows in graded for row in rows]
        finally:
            limits.stop.set()  # so that Ctrl-C leaves no worker behind


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([_as_text(row[column] or "") for column in COLUMNS] for row in rows)
    write_whole(path, "\ufeff" + text.getvalue())  # Excel needs the mark to read UTF-8


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    cell = cell.encode(errors="replace").decode()  # a file's name need not be valid Unicode
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell
