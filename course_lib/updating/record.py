"""What the course has put in a folder, by which a learner's work is told from old material."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from course_lib.updating.notebook import Outline, digest, outline
from course_lib.updating.writing import STATE, write

RECORD = f"{STATE}/given.json"
# What `course init` gave at the one release that kept no record. It never changes.
FIRST_RELEASE = Path(__file__).with_name("given-79924c2.json")


@dataclass
class Record:
    """By path: the digest of what was last given, and every version that may have been."""

    current: dict[str, str] = field(default_factory=dict)
    versions: dict[str, dict[str, Outline]] = field(default_factory=dict)

    @classmethod
    def of(cls, root: Path) -> "Record":
        # Without its record a folder still updates, but more is taken for the learner's work.
        if (root / RECORD).is_file():
            with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
                return cls._read(root / RECORD)
        return cls._read(FIRST_RELEASE)

    @classmethod
    def _read(cls, path: Path) -> "Record":
        stored = json.loads(path.read_bytes())
        versions = {
            name: {key: [(id_, cell) for id_, cell in cells] for key, cells in known.items()}
            for name, known in stored["versions"].items()
        }
        return cls(
            {name: key for name, key in stored["current"].items() if name in versions}, versions
        )

    def learn(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            cells = outline(content) if name.endswith(".ipynb") else []
            self.versions.setdefault(name, {})[digest(content)] = cells

    def save(self, root: Path) -> None:
        write(root / RECORD, f"{json.dumps(vars(self), separators=(',', ':'))}\n".encode())


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: digest(content) for name, content in files.items()}
