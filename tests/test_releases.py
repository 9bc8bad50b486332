"""Programs written against a release, and work stored with it, still work."""

import copy
import json

import pytest
from pytest import approx

from tests.conftest import ROOT
from tools import stored_work, surface
from tools.releases import STORED, releases

RELEASES = releases()


def pinned(release, name):
    return json.loads((STORED / release / f"{name}.json").read_bytes())


@pytest.fixture(scope="module")
def today():
    return surface.describe(ROOT)


def test_the_first_release_is_pinned():
    assert "79924c2" in RELEASES


@pytest.mark.parametrize("release", RELEASES)
def test_no_name_argument_flag_or_key_is_lost(release, today):
    assert list(surface.breaks(pinned(release, "surface"), today)) == []


RUN = "course_lib.training.Run"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["names"].pop(f"{RUN}.history"), "Run.history is gone"),
        (lambda s: s["names"][RUN].pop(2), "the argument beta is gone"),
        (lambda s: s["names"][RUN].reverse(), "the argument route has moved"),
        (lambda s: s["names"][RUN][2].pop(), "the default of beta has changed"),
        (lambda s: s["names"][RUN].append(["new", "KEYWORD_ONLY"]), "new has no default"),
        (lambda s: s["flags"]["race"].remove("--pairs"), "race: --pairs is gone"),
        (lambda s: s["keys"]["doctor"].remove(".checks[].mend"), ".checks[].mend is gone"),
    ],
)
def test_each_kind_of_break_is_found(today, change, message):
    changed = copy.deepcopy(today)
    change(changed)
    assert any(message in found for found in surface.breaks(today, changed))


@pytest.mark.parametrize("release", RELEASES)
def test_a_saved_run_goes_on_to_where_the_release_took_it(release):
    for name, end in pinned(release, "results")["ends"].items():
        run = stored_work.new_run(name).restore(STORED / release / f"{name}.pt")
        assert run.step == 4
        # Windows' build of PyTorch ends 3e-5 of the distance from Linux's.
        assert run.train(progress=False).latest.kl_to_target == approx(end, rel=1e-3), name


@pytest.mark.parametrize("release", RELEASES)
def test_a_task_table_has_the_target_that_it_had(release):
    tables = pinned(release, "results")["tables"]
    assert len(tables) == 2
    for name, figures in tables.items():
        found = stored_work.table_figures(STORED / release / name)
        assert found == {key: approx(values) for key, values in figures.items()}


@pytest.mark.parametrize("release", RELEASES)
def test_answered_exercises_still_pass(release, capsys):
    status = surface.main(["grade", str(STORED / release), "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    answered = [row for row in results if f"{row['exercise']}.ipynb" in stored_work.ANSWERED]
    assert status == 1 and [row["status"] for row in answered] == ["pass"] * 8
