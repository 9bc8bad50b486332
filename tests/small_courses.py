"""Notebooks of a few cells, for the tests of updating."""

import json


def cell(id_, text):
    """Text that starts with "# " makes a Markdown cell."""
    made = {"id": id_, "metadata": {}, "source": text.splitlines(True)}
    if text.startswith("# "):
        return made | {"cell_type": "markdown"}
    return made | {"cell_type": "code", "outputs": [], "execution_count": None}


def notebook(cells, exercise=True):
    """From a dict of each cell's text by its id, or a list of cells."""
    cells = [cell(*item) for item in cells.items()] if isinstance(cells, dict) else cells
    metadata = {"routes_to_pistar": {"exercise": "small"}} if exercise else {}
    made = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(made, indent=1).encode()


def texts(content):
    return ["".join(each["source"]) for each in json.loads(content)["cells"]]


def stub(name, arguments=""):
    return f"def {name}({arguments}):\n    raise NotImplementedError"


def answer(name, value=1):
    return f"def {name}():\n    return {value}"


def as_run(content):
    """As JupyterLab saves it after Shift-Enter on every cell."""
    saved = json.loads(content)
    for each in saved["cells"]:
        each["metadata"] = {"scrolled": True}
        if each["cell_type"] == "code":
            printed = {"output_type": "stream", "name": "stdout", "text": "ran"}
            each.update(execution_count=7, outputs=[printed])
    saved["cells"].append(cell("added-by-jupyter", ""))
    saved["metadata"]["widgets"] = {}
    return json.dumps(saved).encode()
