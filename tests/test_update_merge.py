"""The merge of a learner's notebook with a newer one."""

import json
import random

import nbformat
import pytest

from course_lib.updating import merge
from course_lib.updating.notebook import digest, outline, parse
from tests.small_courses import answer, as_run, cell, notebook, stub, texts

OLD = {"top": "# Title", "setup": "import math", "ask": "# Write f", "f": stub("f"), "end": "# Bye"}


def merged(mine, new, old=OLD, current=None):
    mine, new, old = (
        each if isinstance(each, bytes) else notebook(each) for each in (mine, new, old)
    )
    versions = {digest(each): outline(each) for each in (old, new)}
    result = merge.merge(parse(mine), new, versions, digest(current or old))
    return result[0] if result else mine


def graded(content):
    """What each function returns once the cells have run in order."""
    names, results = {}, {}
    for each in json.loads(content)["cells"]:
        if each["cell_type"] == "code":
            exec("".join(each["source"]), names)
    for name, function in names.items():
        try:
            results[name] = function()
        except (NotImplementedError, TypeError, NameError):
            continue
    return results


def test_a_chapter_that_was_only_run_gets_the_new_version():
    old, new = notebook(OLD, False), notebook(OLD | {"top": "# Better"}, False)
    assert merged(as_run(old), new, old) == new


def test_answers_and_notes_stay_in_place_among_new_text_and_exercises():
    mine = notebook(OLD | {"f": answer("f")}).replace(b"\n", b"\r\n")
    mine = json.loads(as_run(mine))
    mine["cells"].insert(4, cell("note", "# Mine: π\ud83d"))
    new = {"top": "# New", "setup": "import math", "ask": "# Write f", "f": stub("f")}
    new |= {"g": stub("g"), "end": "# Bye"}
    result = merged(json.dumps(mine).encode(), new)
    expected = ["# New", "import math", "# Write f", answer("f"), "# Mine: π\ud83d", stub("g")]
    assert texts(result) == [*expected, "# Bye"]
    assert json.loads(result)["cells"][3]["outputs"][0]["text"] == "ran"


def test_an_untouched_stub_gets_the_new_stub():
    result = merged(OLD | {"end": "# My note"}, OLD | {"f": stub("f", "x")})
    assert texts(result)[3:] == [stub("f", "x"), "# My note"]


def test_an_answer_stays_the_answer_and_the_new_stub_is_quoted():
    result = merged(OLD | {"f": answer("f")}, OLD | {"f": stub("f", "x")})
    assert graded(result) == {"f": 1} and stub("f", "x") in texts(result)[4]


def test_any_other_cell_that_both_changed_is_there_in_both_versions():
    result = merged(OLD | {"setup": "import math, re"}, OLD | {"setup": "import math, os"})
    assert texts(result)[1:4] == ["import math, os", merge.BOTH_CHANGED, "import math, re"]


def test_a_removed_cell_goes_unless_it_was_edited_and_a_deleted_one_stays_away():
    mine = {key: text for key, text in (OLD | {"ask": "# Mine"}).items() if key != "top"}
    new = {"top": "# Title", "setup": "import math", "f": stub("f")}
    assert texts(merged(mine, new)) == ["import math", "# Mine", stub("f")]


def test_an_import_that_the_course_drops_stays_for_an_answer_that_needs_it():
    new = OLD | {"setup": "import os"}
    assert graded(merged(OLD | {"f": answer("f", "math.floor(2.5)")}, new)) == {"f": 2}
    assert "import math" not in texts(merged(OLD | {"f": answer("f")}, new))


def test_a_stub_never_lands_after_an_answer_that_was_moved_into_another_cell():
    old = {"f": stub("f"), "g": stub("g")}
    mine = {"f": f"{answer('f')}\n{answer('g', 2)}"}
    assert graded(merged(mine, old | {"g": stub("g", "x")}, old)) == {"f": 1, "g": 2}


def test_a_new_order_never_puts_an_earlier_attempt_last():
    old = {"f": stub("f"), "g": stub("g")}
    mine = {"f": answer("f", "'wrong'"), "g": stub("g"), "again": answer("f")}
    assert graded(merged(mine, {"g": stub("g"), "f": stub("f")}, old)) == {"f": 1}


@pytest.mark.parametrize("ids", ["lost", "changed", "all the same"])
def test_cells_are_known_without_their_ids(ids):
    cells = json.loads(notebook(OLD | {"f": answer("f")}))["cells"]
    cells.insert(2, cell("", "two = math.sqrt(4)"))
    for number, each in enumerate(cells):
        each["id"] = f"other-{number}" if ids == "changed" else "same"
        if ids == "lost":
            del each["id"]
    new = OLD | {"setup": "import math, os", "ask": "# Now write f"}
    result = merged(notebook(cells), new)
    expected = ["# Title", "import math, os", "two = math.sqrt(4)", "# Now write f", answer("f")]
    assert texts(result) == [*expected, "# Bye"]
    assert len({each["id"] for each in json.loads(result)["cells"]}) == 6


def test_an_old_tab_that_was_saved_over_the_update_is_brought_up_again():
    new = notebook(OLD | {"g": stub("g")})
    result = merged(OLD | {"f": answer("f")}, new, current=new)
    assert texts(result)[3:] == [answer("f"), "# Bye", stub("g")]


def edited(cells, chance, who):
    """After random changes, and what was typed in making them."""
    cells = [dict(each) for each in cells]
    for _ in range(chance.randrange(6)):
        at, mark = chance.randrange(len(cells)), f"{who}{chance.randrange(10**9)}"
        text, name = "".join(cells[at]["source"]), chance.choice("fgh")
        action = chance.choice(["edit", "edit", "add", "define", "delete", "move", "id", "copy"])
        if action == "edit" and text.startswith("def ") and who == "learner":
            cells[at] = cell(cells[at]["id"], answer(text[4], repr(mark)))
        elif action == "edit":
            cells[at] = cells[at] | {"source": f"{text}\n#{mark}"}
        elif action == "add":
            cells.insert(at, cell(mark, chance.choice([f"# {mark}", f"{mark} = 1"])))
        elif action == "define":
            cells.insert(
                at, cell(mark, answer(name, repr(mark)) if who == "learner" else stub(name))
            )
        elif action == "delete" and len(cells) > 1:
            del cells[at]
        elif action == "move":
            cells.insert(chance.randrange(len(cells)), cells.pop(at))
        elif action == "id":
            cells[at]["id"] = mark
        elif action == "copy":
            cells.append(cells[at] | {"id": mark})
    typed = [text for text in texts(notebook(cells)) if who in text]
    return cells, typed


def test_whatever_both_sides_do_nothing_typed_is_lost_and_a_second_merge_changes_nothing():
    first = json.loads(notebook(OLD | {"ask-g": "# Write g", "g": stub("g")}))["cells"]
    for seed in range(400):
        chance, old, mine = random.Random(seed), first, first
        for _ in range(2):  # the second update starts from a merged notebook
            (mine, typed), (new, news) = edited(mine, chance, "learner"), edited(old, chance, "us")
            result = merged(notebook(mine), notebook(new), notebook(old))
            after, before = texts(result), texts(notebook(old))
            assert all(after.count(text) >= typed.count(text) for text in typed), seed
            assert graded(result).items() >= graded(notebook(mine)).items(), seed
            assert all(text in "".join(after) for text in news if text not in before), seed
            assert merged(result, notebook(new), notebook(old)) == result, seed
            old, mine = new, json.loads(result)["cells"]
            assert len({each["id"] for each in mine}) == len(mine), seed
        if seed < 20:
            nbformat.validate(json.loads(result))
