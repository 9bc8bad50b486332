"""Bringing each file of a folder to the course's new version.

Every step is atomic and looks only at what is on the disk, so a second run finishes a killed one.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from course_lib.errors import InputError
from course_lib.updating.merge import merge
from course_lib.updating.notebook import cell_digest, digest, outline, parse
from course_lib.updating.record import Record, digests
from course_lib.updating.writing import Backup, set_aside, write

MergeLines = Callable[[str, bytes], bytes | None]  # of a path and the learner's file, if it can


@dataclass
class Changes:
    """docs/commands.md describes these."""

    updated: list[str] = field(default_factory=list)
    merged: list[str] = field(default_factory=list)
    to_review: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    set_aside: dict[str, str] = field(default_factory=dict)


class Folder:
    def __init__(self, root: Path) -> None:
        self.root, self.record = root, Record.of(root)
        self.backup, self.changes = Backup(root), Changes()

    def bring_in(self, new: Mapping[str, bytes], merge_lines: MergeLines = lambda *_: None) -> None:
        for name, content in new.items():
            if name.endswith(".ipynb") and parse(content) is None:
                raise InputError(f"The new course's {name} is damaged, so nothing was changed.")
        self.record.learn(new)
        self.record.save(self.root)  # first, or what a killed run wrote would pass for work
        for name in sorted(self.record.current.keys() - new.keys()):
            if (self.root / name).is_file() and not self._follow_rename(name, new):
                self._remove(name)
        for name, content in sorted(new.items()):
            self._update(name, content, merge_lines)
        self.record.current = digests(new)
        self.record.save(self.root)

    def _follow_rename(self, name: str, new: Mapping[str, bytes]) -> bool:
        """Move a notebook to the new path in its folder that has most of its cells."""
        if not name.endswith(".ipynb"):
            return False
        given = self.record.versions[name].get(self.record.current[name], [])
        for target in sorted(new.keys() - self.record.current.keys()):
            path, origin = self.root / target, self.root / name
            # On Windows and macOS, names that differ only in case are one file.
            is_free = not os.path.lexists(path) or (path.exists() and path.samefile(origin))
            if not is_free or path.parent != origin.parent:
                continue
            theirs = {mark for cell in outline(new[target]) for mark in cell}
            if 2 * sum(not theirs.isdisjoint(cell) for cell in given) > len(given):
                self.record.versions[target] = (
                    self.record.versions[name] | self.record.versions[target]
                )
                self.record.save(self.root)
                origin.rename(path)
                self.changes.renamed[name] = target
                return True
        return False

    def _remove(self, name: str) -> None:
        path, known = self.root / name, self.record.versions[name]
        mine = path.read_bytes()
        notebook = parse(mine) if name.endswith(".ipynb") else None
        given = {cell for cells in known.values() for _, cell in cells}
        if digest(mine) in known or (notebook and given >= {*map(cell_digest, notebook["cells"])}):
            self.backup.keep(name, mine)
            path.unlink()
            self.changes.removed.append(name)
        else:
            self.changes.kept.append(name)

    def _update(self, name: str, content: bytes, merge_lines: MergeLines) -> None:
        path, known = self.root / name, self.record.versions[name]
        current = self.record.current.get(name, "")
        is_news = digest(content) != current
        if not path.is_file():
            if is_news:  # otherwise the learner removed it, and it stays away
                self._make_way(name)
                self._write(name, content, content)
            return
        mine = path.read_bytes()
        if digest(mine) == digest(content):
            return
        notebook = parse(mine) if name.endswith(".ipynb") else None
        if digest(mine) in known:
            result = content
        elif notebook and (current or self._is_the_courses(name, mine)):
            if not (merged := merge(notebook, content, known, current)):
                return
            result, notes = merged
            if notes:
                self.changes.to_review.append(name)
        elif not is_news:
            return
        elif not name.endswith(".ipynb") and (lines := merge_lines(name, mine)) is not None:
            result = lines
        else:
            self._make_way(name)
            return self._write(name, content, content)
        if result != mine:
            self.backup.keep(name, mine)
            self._write(name, result, content)

    def _is_the_courses(self, name: str, mine: bytes) -> bool:
        """False for a learner's own notebook, at a path that the course has now taken."""
        known = self.record.versions[name].values()
        marks = {mark for cells in known for cell in cells for mark in cell}
        return any(not marks.isdisjoint(cell) for cell in outline(mine))

    def _make_way(self, name: str) -> None:
        """Set aside whatever is at this path, or is a file where it needs a folder."""
        path = self.root / name
        for place in (path, *path.parents[: name.count("/")]):
            if os.path.lexists(place) and (place == path or not place.is_dir()):
                before, after = (p.relative_to(self.root) for p in (place, set_aside(place)))
                self.changes.set_aside[before.as_posix()] = after.as_posix()

    def _write(self, name: str, result: bytes, content: bytes) -> None:
        write(self.root / name, result)
        (self.changes.updated if result == content else self.changes.merged).append(name)
