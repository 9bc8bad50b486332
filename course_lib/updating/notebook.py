"""A notebook as plain JSON, and the digests by which files and cells are recognised."""

import hashlib
import json
from typing import Any

Cell = dict[str, Any]
Notebook = dict[str, Any]
Outline = list[tuple[str, str]]  # each cell's id and digest


def digest(content: bytes) -> str:
    """The same whichever way the lines end."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def parse(content: bytes) -> Notebook | None:
    """None if it is damaged. Empty cells are left out: running the last cell adds one."""
    try:
        notebook: Notebook = json.loads(content)
        notebook["metadata"] = dict(notebook.get("metadata", {}))
        notebook["cells"] = [
            cell | {"id": str(cell.get("id", "")), "cell_type": str(cell["cell_type"])}
            for cell in notebook["cells"]
            if source(cell).strip()
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return notebook


def serialise(notebook: Notebook) -> bytes:
    text = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False)  # as Jupyter does
    return f"{text}\n".encode(errors="backslashreplace")


def source(cell: Cell) -> str:
    return "".join(cell["source"]).replace("\r\n", "\n")


def cell_digest(cell: Cell) -> str:
    return digest(json.dumps([cell["cell_type"], source(cell).rstrip()]).encode())


def outline(content: bytes) -> Outline:
    notebook = parse(content) or {"cells": []}
    return [(cell["id"], cell_digest(cell)) for cell in notebook["cells"]]
