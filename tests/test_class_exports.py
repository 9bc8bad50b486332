"""A class as learning platforms export it, with the cells that real learners leave in."""

import csv
import io
import json
import zipfile
from pathlib import Path

import nbformat
import pytest

from course_lib.grading import archives
from course_lib.grading.stubs import make_stub
from tests.conftest import ROOT

FIRST = "00_start_here.ipynb"
RIGHT = "def chance_right(p, beta):\n    return p / (p + (1 - p) * math.exp(-1 / beta))"
WRONG = "def chance_right(p, beta):\n    return p"


def answered(*cells):
    notebook = nbformat.reads(make_stub(ROOT / "solutions" / FIRST), 4)
    notebook.cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
    return nbformat.writes(notebook)


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize("wrapper", ["", "Week 1/"])
def test_a_zip_of_zips_and_folders(course, tmp_path, monkeypatch, wrapper):
    monkeypatch.setattr(archives, "MAX_BYTES", 10**6)
    right, wrong = answered("import math", RIGHT), answered(WRONG)
    export = {
        "ann.zip": zipped({"inner.zip": zipped({"hw1\\ann_77_homework.ipynb": right})}),
        f"bo/hw1/{FIRST}": wrong,
        "bo/hw1/00_start_here (1).ipynb": right,
        f"cy/course/exercises/{FIRST}": make_stub(ROOT / "solutions" / FIRST),
        f"cy/course/solutions/{FIRST}": (ROOT / "solutions" / FIRST).read_bytes(),
        "di.zip": zipped({FIRST: right, "../escaped.txt": ""}),
        "ed.zip": zipped({FIRST: right, "zeros": bytes(2 * 10**6)}),
        "flo/zeros": bytes(2 * 10**6),
        "gus/../../escaped.txt": "",
        "hal.pdf": "%PDF",
        "__MACOSX/._ann.zip": "",
    }
    (tmp_path / "class.zip").write_bytes(zipped({wrapper + n: c for n, c in export.items()}))
    assert course("grade --class class.zip --csv marks.csv")[0] == 1
    with (tmp_path / "marks.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["function"] == "chance_right"]
    marks = {Path(row["submission"]).name: row for row in rows}
    refused = {"di.zip": "leaves its folder", "ed.zip": "limit of 1 MB", "flo": "limit of 1 MB"}
    refused |= {"gus": "leaves its folder", "hal.pdf": "not a Jupyter notebook"}
    expected = {"ann.zip": "pass", "bo": "pass", "cy": "todo"} | dict.fromkeys(refused, "error")
    assert {name: row["status"] for name, row in marks.items()} == expected
    assert all(words in marks[name]["message"] for name, words in refused.items())
    inside = Path("class.zip", wrapper, "ann.zip/inner.zip/hw1/ann_77_homework.ipynb")
    assert Path(marks["ann.zip"]["file"]) == inside
    assert marks["bo"]["file"].endswith("(1).ipynb") and f"{FIRST} passes 0" in marks["bo"]["why"]


def test_magics_shell_lines_and_failed_imports_cost_nothing_and_start_nothing(course, tmp_path):
    cells = [
        "%matplotlib inline\n%load_ext nowhere\nimport nowhere, math\nnowhere.style()",
        "!echo > bang\nlisted = !echo > captured\n%sx echo > sx\n%time !echo > timed",
        "%%bash\necho > bash",
        "%pip --log pip-log list",
        "pip --log bare-pip-log list",
        f"%%time\n{RIGHT}",
    ]
    (tmp_path / "exercises").mkdir()
    (tmp_path / "exercises" / FIRST).write_text(answered(*cells), encoding="utf-8")
    assert course(f"grade exercises/{FIRST}")[0] == 0
    assert [path.name for path in (tmp_path / "exercises").iterdir()] == [FIRST]


def test_an_answer_that_needs_a_failed_import_is_told_which(course, tmp_path, monkeypatch):
    (tmp_path / "exercises").mkdir()
    source = "import nowhere\ndef chance_right(p, beta):\n    return nowhere.f(p)"
    (tmp_path / "exercises" / FIRST).write_text(answered(source), encoding="utf-8")
    monkeypatch.chdir(tmp_path / "exercises")  # where a learner is likely to be
    result = json.loads(course("grade --json")[1])["results"][0]
    assert result["status"] == "error" and "No module named 'nowhere'" in result["message"]
