"""`course update`. For a clone it needs only the standard library, as start.py relies on."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from course_lib.errors import CourseError, InputError
from course_lib.updating.clone import update_clone
from course_lib.updating.folder import Changes, Folder
from course_lib.updating.record import RECORD

PARTS = ("notebooks", "exercises", "solutions", "examples", "docs")
PACKAGE = "the installed package"


def run(arguments: Namespace) -> int:
    folder = Folder(_find_root(arguments.folder))
    try:
        source = update_clone(folder) if _is_clone(folder.root) else _from_package(folder)
    except (CourseError, OSError) as error:
        if folder.changes == Changes():
            raise
        advice = "The update is part done, and nothing is lost: run it again to finish."
        # The next run will not know what this one moved.
        said = [f"{str(error).rstrip('.')}.", advice, *_moves(folder.changes)]
        raise InputError(" ".join(said)) from None
    backup = folder.backup.folder if folder.backup.folder.exists() else None
    if arguments.json:
        found = {"folder": str(folder.root), "source": source, "backup": backup and str(backup)}
        print(json.dumps(found | asdict(folder.changes), indent=2))
    else:
        print(*_report(folder.changes, source, backup), sep="\n")
    return 0


def _find_root(given: Path | None) -> Path:
    start = (given or Path.cwd()).resolve()
    for root in (start,) if given else (start, *start.parents):
        has_parts = sum((root / part).is_dir() for part in PARTS) > 2 and any(
            root.glob("*/00_start_here.ipynb")
        )
        if _is_clone(root) or (root / RECORD).is_file() or has_parts:
            return root
    raise InputError(f"{start}: is neither a clone of the course nor a folder from `course init`.")


def _is_clone(root: Path) -> bool:
    return (root / "course_lib/cli").is_dir()


def _from_package(folder: Folder) -> str:
    from course_lib.cli.init import material  # late: it needs the installed packages

    folder.bring_in(dict(material()))
    return PACKAGE


def _report(changes: Changes, source: str, backup: Path | None) -> Iterator[str]:
    if changes == Changes():
        yield f"Already up to date with {source}."
        if source == PACKAGE:
            yield "For a newer course, install a newer package first: see docs/setup.md."
        return
    counts = {
        "new or replaced": changes.updated,
        "merged": changes.merged,
        "removed": changes.removed,
    }
    listed = ", ".join(f"{len(names)} {kind}" for kind, names in counts.items() if names)
    yield f"Updated from {source}. Files: {listed}." if listed else f"Updated from {source}."
    for name in changes.merged:
        look = ' Search it for "Course update", to compare.' if name in changes.to_review else ""
        yield f"  {name} keeps your work.{look}"
    for name in changes.kept:
        yield f"  {name} is no longer part of the course. It has changes, so it stays."
    yield from (f"  {move}" for move in _moves(changes))
    if backup:
        yield f"The files as they were are in {backup}"
    yield (
        "If a notebook is open in JupyterLab, use File > Reload Notebook from Disk, and restart "
        "its kernel."
    )


def _moves(changes: Changes) -> Iterator[str]:
    for old, new in changes.renamed.items():
        yield f"{old} is now {new}."
    for name, now in changes.set_aside.items():
        yield f"{name} could not be merged with the course's. Yours is now {now}."
