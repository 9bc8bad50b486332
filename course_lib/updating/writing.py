"""Changing a learner's files so that a kill, a full disk or a power cut loses none."""

import glob
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from course_lib.files import replacing

STATE = ".course"  # hidden, so JupyterLab does not list it and the grader does not search it


def write(path: Path, content: bytes) -> None:
    path = Path(os.path.realpath(path))  # a link stays a link
    for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        left_by_a_kill.unlink(missing_ok=True)
    with replacing(path) as partial:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)


def set_aside(path: Path) -> Path:
    """Rename it to a free name beside it, such as `loss.yours.py`."""
    names = (path.with_name(f"{path.stem}.yours{end}{path.suffix}") for end in _endings())
    return path.rename(next(name for name in names if not os.path.lexists(name)))


class Backup:
    """A folder for one update, which is made when there is first something to keep."""

    def __init__(self, root: Path) -> None:
        now = time.strftime("%Y-%m-%d-%H%M%S")
        folders = (root / STATE / "backups" / f"{now}{end}" for end in _endings())
        self.folder = next(folder for folder in folders if not folder.exists())

    def keep(self, name: str, content: bytes) -> None:
        write(self.folder / name, content)


def _endings() -> Iterator[str]:
    return itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
