"""How long feedback takes: `python benchmarks/grading.py [--json] [--submissions N]`.

A class hands in copies of solutions/. The baseline grades one of them a notebook at a time, each
in a process of its own.
"""

import argparse
import heapq
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from course_lib.grading.exercise import Exercise
from course_lib.grading.exercises import BY_NAME
from course_lib.grading.judge import judge
from course_lib.grading.trial import trial_run
from course_lib.worlds import toy_world

SOLUTIONS = Path(__file__).resolve().parent.parent / "solutions"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def slowest_check(exercise: Exercise) -> float:
    answers = [exercise.solution, *(mistake.version for mistake in exercise.mistakes)]
    return max(seconds(partial(judge, exercise, answer)) for answer in answers)


def two_runs(exercise: Exercise) -> None:
    """As `train_with` makes."""
    assert exercise.plug
    for _ in range(2):
        trial_run(exercise.plug, exercise.solution, toy_world(), 0.5).train(progress=False)


def grade(*arguments: object) -> None:
    command = [sys.executable, "-m", "course_lib", "grade", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def measure(submissions: int) -> dict[str, Any]:
    checks = {name: slowest_check(exercise) for name, exercise in BY_NAME.items()}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(submissions):
            shutil.copytree(SOLUTIONS, Path(folder, str(number)))
        whole_class = seconds(partial(grade, "--class", folder))
    baseline = seconds(partial(grade, *sorted(SOLUTIONS.glob("*.ipynb"))))
    return {
        "median_check_seconds": statistics.median(checks.values()),
        **{
            f"{name}_check_seconds": checks[name]
            for name in heapq.nlargest(8, checks, checks.__getitem__)
        },
        "slowest_training_seconds": max(
            seconds(partial(two_runs, exercise)) for exercise in BY_NAME.values() if exercise.plug
        ),
        "submissions": submissions,
        "class_seconds": whole_class,
        "baseline_seconds_for_one": baseline,
        "ratio": baseline * submissions / whole_class,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--submissions", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.submissions < 1:
        parser.error("--submissions must be at least 1")
    result = measure(arguments.submissions)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print(
            "\n".join(f"{value:8.2f}  {name.replace('_', ' ')}" for name, value in result.items())
        )


if __name__ == "__main__":
    main()
