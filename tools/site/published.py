"""Which files the site shows and offers for download."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from course_lib.errors import InputError
from course_lib.grading.stubs import make_stub
from tools.recording import Recording, read_recordings

COLAB = "colab"  # the folder of the Colab editions


@dataclass(frozen=True)
class Notebook:
    text: str
    cells: list[NotebookNode]
    recordings: dict[str, Recording]


def published(root: Path) -> dict[str, Notebook]:
    """Each notebook, by its path. Exercises are made afresh, so no answer is given away."""
    notebooks = {}
    for path in sorted([*root.glob("notebooks/*.ipynb"), *root.glob("solutions/*.ipynb")]):
        try:
            texts = {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8")}
            if path.parent.name == "solutions":
                texts[f"exercises/{path.name}"] = make_stub(path)
            for name, text in texts.items():
                cells = nbformat.reads(text, as_version=4).cells
                notebooks[name] = Notebook(text, cells, read_recordings(root / name))
        except ValueError as error:
            raise InputError(f"{path}: is not a notebook ({error}).") from None
    return notebooks


def downloads(root: Path, notebooks: dict[str, Notebook]) -> Iterator[tuple[str, str]]:
    """Scripts, but no data: a learner may keep their own among the examples."""
    yield from ((path, notebook.text) for path, notebook in notebooks.items())
    for path in [*root.glob("LICENSE"), *root.glob("examples/*.py")]:
        yield path.relative_to(root).as_posix(), path.read_text(encoding="utf-8")
