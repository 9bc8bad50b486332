"""What the checks say of a set of answers: `python benchmarks/blind_feedback.py FOLDER [--json]`.

The folder's .py files are run. Each answer in them is a function called EXERCISE__right or
EXERCISE__any_label, whose docstring says what is wrong with it. Whether a name fits the bug has to
be judged by reading the two side by side.
"""

import argparse
import inspect
import json
import runpy
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from course_lib.grading.exercise import Function
from course_lib.grading.exercises import BY_NAME
from course_lib.grading.judge import judge

KINDS = ("right-passed", "right-failed", "wrong-passed", "named", "unnamed")


def answers_in(folder: Path) -> Iterator[tuple[str, Function]]:
    for path in sorted(folder.glob("*.py")):
        for label, answer in runpy.run_path(str(path)).items():
            exercise, separator, _ = label.partition("__")
            if separator and exercise in BY_NAME and callable(answer):
                yield label, answer


def verdict(label: str, answer: Function) -> dict[str, Any]:
    exercise, _, bug = label.partition("__")
    with warnings.catch_warnings(action="ignore"):
        result = judge(BY_NAME[exercise], answer)
    passed = result.status == "pass"
    if bug.rstrip("_0123456789") == "right":
        kind = "right-passed" if passed else "right-failed"
    elif passed:
        kind = "wrong-passed"
    else:
        kind = "named" if result.mistake else "unnamed"
    return {
        "answer": label,
        "intended": " ".join((inspect.getdoc(answer) or "").split()),
        "kind": kind,
        "status": result.status,
        "mistake": result.mistake,
        "message": result.message,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    rows = [verdict(label, answer) for label, answer in answers_in(arguments.folder)]
    if not rows:
        parser.error(f"{arguments.folder} has no .py file with an answer in it")
    found = Counter(row["kind"] for row in rows)
    counts = {kind: found[kind] for kind in KINDS}
    if arguments.json:
        print(json.dumps({"answers": rows, "counts": counts}, indent=2))
        return
    for row in rows:
        said = row["message"].split("\n\n")[0] if row["mistake"] else row["message"]
        name = f" ({row['mistake']})" if row["mistake"] else ""
        print(f"{row['answer']}: {row['kind']}\n  intended: {row['intended']}")
        print(f"  {row['status']}{name}: {' '.join(said.split())}")
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()))


if __name__ == "__main__":
    main()
