"""Answers in other styles than the course's. tests/model_written/README.md says whose."""

import json

import pytest

from benchmarks.blind_feedback import answers_in, verdict
from tests.conftest import ROOT

FOLDER = ROOT / "tests" / "model_written"
ANSWERS = dict(answers_in(FOLDER))
NAMES = json.loads((FOLDER / "names.json").read_bytes())


def test_every_wrong_answer_has_been_judged():
    assert set(NAMES) == {label for label in ANSWERS if not label.endswith("__right")}


@pytest.mark.parametrize("label", ANSWERS)
def test_it_passes_if_right_and_otherwise_gets_the_name_that_was_judged_to_fit(label):
    row = verdict(label, ANSWERS[label])
    assert (row["status"] == "pass") == (label not in NAMES), row["message"]
    assert row["mistake"] == NAMES.get(label), row["message"]
