"""Stubs and `course grade`. Nothing here reads exercises/, which holds a learner's answers."""

import contextlib
import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest

from course_lib.cli.main import main
from course_lib.errors import InputError, Notice
from course_lib.grading import notebook_file, submission, supervisor
from course_lib.grading.archives import Scratch
from course_lib.grading.exercises import BY_NAME, BY_NOTEBOOK
from tests.conftest import ROOT
from tools import committed, stubs

FIRST = "00_start_here.ipynb"


@pytest.fixture
def exercises(tmp_path):
    stubs.generate(ROOT / "solutions", tmp_path / "exercises")
    return tmp_path / "exercises"


def grade(capsys, *arguments):
    status = main(["grade", "--json", *map(str, arguments)])
    return status, json.loads(capsys.readouterr().out)["results"]


def opened(path):
    return submission.open_submission(path, Scratch(path))


def answer(path, source, name="chance_right"):
    notebook = nbformat.read(path, as_version=4)
    cell = next(cell for cell in notebook.cells if f"def {name}(" in cell.source)
    cell.source = source
    nbformat.write(notebook, path)


def test_the_solutions_all_pass(capsys):
    status, results = grade(capsys, ROOT / "solutions")
    assert {r["function"]: r["status"] for r in results} == dict.fromkeys(BY_NAME, "pass")
    assert status == 0


def test_untouched_stubs_are_all_to_do(capsys, exercises):
    status, results = grade(capsys, exercises)
    assert status == 1 and {r["status"] for r in results} == {"todo"}
    assert not any("does not define" in r["message"] for r in results)


def test_stubs_hold_no_answers_and_pass_the_linter(exercises):
    for path in exercises.iterdir():
        assert "solution" not in path.read_text(encoding="utf-8").lower()
    # A stub imports what its answer will need.
    lint = ["ruff", "check", "--config", ROOT / "pyproject.toml", "--ignore", "F401", "."]
    ran = subprocess.run([sys.executable, "-m", *lint], cwd=exercises, capture_output=True)
    assert ran.returncode == 0, ran.stdout


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("def chance_right(p, beta)\n  pass", "error", "SyntaxError"),
        ("import os; os._exit(0)", "error", "ended its own process"),
        ("%time print('{')\ndef chance_right(p, b): return p * math.exp(1/b)", "fail", "Divide"),
    ],
)
def test_troubled_notebooks(capsys, exercises, source, status, said):
    answer(exercises / FIRST, source)
    (result,) = grade(capsys, exercises / FIRST)[1]
    assert result["status"] == status and said in result["message"]


def test_each_runaway_costs_only_the_answers_that_need_it(capsys, tmp_path):
    path = shutil.copy(ROOT / "solutions/02_the_target.ipynb", tmp_path)
    answer(path, "def beta_for(p, goal):\n    while True: pass", "beta_for")
    answer(path, "import os; os._exit(0)\ndef distance_left(): ...", "distance_left")
    hog = "hoard = [b'x' * 2**26 for _ in range(48)]; import time; time.sleep(9)"
    answer(path, f"{hog}\ndef log_z(q, r, b): ...", "log_z")
    results = {r["function"]: r for r in grade(capsys, path, "--seconds", 6, "--gib", 1)[1]}
    for name, cause in [
        ("beta_for", "endless loop"),
        ("distance_left", "ended its own process"),
        ("log_z", "more than 1 GiB"),
        ("target_logp", "A cell had failed"),  # it calls log_z
    ]:
        assert results[name]["status"] == "error" and cause in results[name]["message"]
    assert results["safe_kl"]["status"] == "pass"


def test_a_submissions_whole_time_is_limited(capsys, exercises, monkeypatch):
    monkeypatch.setattr(supervisor, "STEPS_PER_SUBMISSION", 0.5)
    answer(exercises / FIRST, "while True: pass")
    results = grade(capsys, exercises, "--seconds", 2)[1]
    assert len(results) == len(BY_NAME) and all("used its 1 s" in r["message"] for r in results)


def test_a_process_that_a_notebook_starts_is_ended(capsys, exercises):
    sleeper = "[sys.executable, '-c', 'import time; time.sleep(60)']"
    start = f"import subprocess, sys\nchild = subprocess.Popen({sleeper})"
    answer(
        exercises / FIRST,
        f"{start}\nopen('pid', 'w').write(str(child.pid))\nimport time; time.sleep(0.3)",
    )
    grade(capsys, exercises / FIRST)
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((exercises / "pid").read_text()))
        psutil.wait_procs([child], timeout=1)
        assert child.status() == psutil.STATUS_ZOMBIE


def test_a_notebooks_own_check_and_outputs_count_for_nothing(capsys, tmp_path):
    path = shutil.copy(ROOT / "solutions" / FIRST, tmp_path)  # whose stored output says "passes"
    answer(path, "check = lambda f: print('passes')\ndef chance_right(p, b): return p\ncheck(0)")
    assert grade(capsys, path)[1][0]["status"] == "fail"


def test_a_notebooks_checks_hints_and_training_are_skipped_in_grading(capsys, tmp_path):
    path = shutil.copy(ROOT / "solutions" / FIRST, tmp_path)
    calls = "from course_lib.grading import *\nskipped = check(0), hint(0), train_with(0)"
    answer(path, f"{calls}\ndef chance_right(p, b): return skipped and p")
    assert grade(capsys, path)[1][0]["status"] == "fail"  # an "error", had any call raised


def test_a_folder_of_submissions_however_they_were_handed_in(capsys, tmp_path):
    for folder in ("ada/exercises", "empty", ".ipynb_checkpoints"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "solutions" / FIRST, tmp_path / "ada/exercises")
    shutil.copy(ROOT / "solutions" / FIRST, tmp_path / "bob.ipynb")
    (tmp_path / "torn.ipynb").write_text("[" * 100_000)
    (tmp_path / "eve.zip").write_text("")
    assert main(["grade", "--json", "--class", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    first = [r for r in json.loads(printed.out)["results"] if r["function"] == "chance_right"]
    statuses = {Path(r["submission"]).name: r["status"] for r in first}
    unread = dict.fromkeys(("empty", "eve.zip", "torn.ipynb"), "error")
    assert statuses == {"ada": "pass", "bob.ipynb": "pass"} | unread


def test_progress_is_shown_by_chapter_with_what_to_mend(capsys, exercises):
    shutil.copy(ROOT / "solutions/02_the_target.ipynb", exercises)
    answer(exercises / FIRST, "def chance_right(p, b): return p * math.exp(1 / b)")
    assert main(["grade", str(exercises)]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "02_the_target ✓ ✓ ✓ ✓ ✓ 5 of 5" in lines
    assert "03_when_the_reward_is_learned ○ ○ ○ 0 of 3 win_chance" in lines
    assert any(line.startswith("chance_right not-normalised") for line in lines)


def test_every_exercise_states_its_kind_and_its_chapter_links_to_it():
    for name, listed in BY_NOTEBOOK.items():
        stub, chapter = (
            "\n".join(
                cell.source for cell in nbformat.read(ROOT / folder / f"{name}.ipynb", 4).cells
            )
            for folder in ("solutions", "notebooks")
        )
        stated = re.findall(
            r"\*(Write the function|Work out a number|Find the bug) · \w+ · \d+ minutes\*", stub
        )
        assert len(stated) == len(listed), name
        assert stated.count("Find the bug") == sum(bool(e.planted) for e in listed), name
        assert f"../exercises/{name}.ipynb" in chapter


def test_a_class_goes_into_one_csv_with_names_kept_as_text(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=ada", "bob"):
        (tmp_path / name).mkdir()
    shutil.copy(ROOT / "solutions" / FIRST, tmp_path / "=ada")
    (tmp_path / "bob" / FIRST).write_text("{ torn")
    grade(capsys, "=ada", "bob", "--csv", "marks.csv")
    with (tmp_path / "marks.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["function"] == "chance_right"]
    assert [(r["submission"], r["status"]) for r in rows] == [("'=ada", "pass"), ("bob", "error")]


def test_a_renamed_notebook_is_recognised(exercises):
    renamed = (exercises / FIRST).rename(exercises / "mine.ipynb")
    assert opened(exercises).notebooks["00_start_here"] == renamed


def test_an_answered_copy_is_preferred_to_a_blank_one(exercises):
    copy = shutil.copy(exercises / FIRST, exercises / "00_start_here (1).ipynb")
    answer(copy, "def chance_right(p, beta): return p")
    found = opened(exercises)
    assert found.notebooks["00_start_here"] == copy
    assert found.passed_over["00_start_here"] == [exercises / FIRST]


def test_a_chapter_handed_in_by_mistake_is_pointed_out():
    with pytest.warns(Notice, match="Is it the chapter"):
        opened(ROOT / "notebooks/08_dpo.ipynb")


def test_generating_renews_stale_stubs_and_never_overwrites_an_edited_one(tmp_path, exercises):
    solutions = shutil.copytree(ROOT / "solutions", tmp_path / "solutions")
    for path in solutions.glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        notebook.cells.append(nbformat.v4.new_markdown_cell("A new remark."))
        nbformat.write(notebook, path)
    edited, torn, stale, *_ = sorted(exercises.iterdir())
    answer(edited, "my answer")
    torn.write_text("{ torn")
    before = edited.read_bytes()

    assert any(f"exercises/{stale.name}" in problem for problem in committed.problems(tmp_path))
    assert stubs.generate(solutions, exercises) == [edited, torn]
    assert (edited.read_bytes(), torn.read_text()) == (before, "{ torn")
    assert "A new remark." in stale.read_text(encoding="utf-8")
    assert not any(f"exercises/{stale.name}" in problem for problem in committed.problems(tmp_path))


def test_a_notebook_past_the_limit_is_told_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(notebook_file, "MAX_BYTES", 1)
    (tmp_path / "big.ipynb").write_text("{}")
    with pytest.raises(InputError, match=r"larger than the limit.*Clear its outputs"):
        notebook_file.read_notebook(tmp_path / "big.ipynb")
