"""Generate exercises/ from solutions/: `python -m tools.stubs`.

In a solution, lines between "# BEGIN SOLUTION" and "# END SOLUTION" and cells tagged "solution"
are left out of the stub. A stub carries a fingerprint of its own cells, so an edited one is
recognised, and is never overwritten.
"""

import re
import sys
from pathlib import Path

import nbformat

from course_lib.errors import InputError
from course_lib.files import write_whole
from course_lib.grading.notebook_file import FORMAT, METADATA_KEY, fingerprint, is_edited

ROOT = Path(__file__).resolve().parent.parent
_ANSWER = re.compile(r"^( *)# BEGIN SOLUTION\n.*?^ *# END SOLUTION$", re.MULTILINE | re.DOTALL)


def make_stub(solution: Path) -> str:
    stub = nbformat.read(solution, as_version=4)
    stub.cells = [cell for cell in stub.cells if "solution" not in cell.metadata.get("tags", ())]
    for cell in stub.cells:
        cell.metadata = {}
        if cell.cell_type == "code":
            cell.source = _ANSWER.sub(r"\1raise NotImplementedError", cell.source)
            cell.outputs, cell.execution_count = [], None
            if re.search("# (BEGIN|END) SOLUTION", cell.source):
                raise InputError(f"{solution}: a solution marker has no partner:\n{cell.source}")
    ours = {"format": FORMAT, "exercise": solution.stem, "stub": fingerprint(stub.cells)}
    stub.metadata = {"kernelspec": stub.metadata.kernelspec, METADATA_KEY: ours}
    return f"{nbformat.writes(stub)}\n"


def generate(solutions: Path, exercises: Path) -> list[Path]:
    """Write every stub that is safe to write, and return the edited notebooks left alone."""
    kept = []
    for solution in sorted(solutions.glob("*.ipynb")):
        path = exercises / solution.name
        if path.exists() and is_edited(path):
            kept.append(path)
        else:
            write_whole(path, make_stub(solution))
    return kept


def main() -> None:
    for edited in generate(ROOT / "solutions", ROOT / "exercises"):
        print(f"{edited} has been edited, so it was left as it is.", file=sys.stderr)


if __name__ == "__main__":
    main()
