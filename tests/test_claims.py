import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from course_lib.errors import InputError
from course_lib.views import claim, claims

FINE = " That is fine if you changed something or stopped a run."


@pytest.fixture
def notes(monkeypatch):
    shown = []
    monkeypatch.delenv("COURSE_STRICT")
    monkeypatch.setattr(claims, "display", lambda bundle, raw: shown.append(bundle))
    return shown


FALSE = [
    (0.3, {"below": 0.02}, "below 0.02. Here it is 0.3."),
    (torch.tensor([1.0, 3.0]), {"above": 2}, "above 2. Here it is 1, 3."),
    (5, {"above": 1, "below": 2}, "between 1 and 2. Here it is 5."),
    ([1.0, 2.5], {"equals": [1, 2], "within": 0.1}, "1, 2, to within 0.1. Here it is 1, 2.5."),
    ([1], {"equals": [1, 1]}, "1, 1. Here it is 1."),
    ("elsewhere", {"equals": "target"}, "target. Here it is elsewhere."),
    (torch.arange(100.0), {"below": 3}, "below 3. Here it is from 0 to 99."),
    (math.nan, {"below": 1}, "below 1. Here it is not a number."),
    (math.inf, {"equals": 0, "within": 1}, "0, to within 1. Here it is infinite."),
    ([], {"above": 0}, "above 0. Here it is empty."),
]


@pytest.mark.parametrize(("value", "expected", "words"), FALSE)
def test_a_false_claim_is_one_line_for_a_reader_and_an_error_for_us(
    value, expected, words, notes, monkeypatch
):
    claim("the gap", lambda: value, **expected)
    assert [note["text/plain"] for note in notes] == [
        f"The text expects the gap to be {words}{FINE}"
    ]
    monkeypatch.setenv("COURSE_STRICT", "1")
    with pytest.raises(AssertionError) as raised:
        claim("the gap", lambda: value, **expected)
    assert words in str(raised.value)


def test_a_true_claim_shows_nothing(notes):
    claim("a", lambda: [torch.tensor(0.61, requires_grad=True), 0.6], equals=0.6, within=0.02)
    claim("b", lambda: ["target", "target"], equals="target")
    claim("c", lambda: False, equals=False)
    assert not notes


def test_a_claim_that_cannot_be_worked_out_stops_only_us(notes, monkeypatch):
    claim("<b>", lambda: {}["<i>"], above=0)
    assert "cannot be worked out (KeyError: '<i>')" in notes[0]["text/plain"]
    assert "<b>" not in notes[0]["text/html"] and "<i>" not in notes[0]["text/html"]
    monkeypatch.setenv("COURSE_STRICT", "1")
    with pytest.raises(KeyError):
        claim("it", lambda: {}["x"], above=0)


def test_a_claim_must_claim_something():
    with pytest.raises(InputError, match="needs either"):
        claim("it", lambda: 1)


@given(st.lists(st.floats(), min_size=1, max_size=5), st.floats(-9, 9), st.floats(-9, 9))
def test_a_claim_holds_just_when_every_value_is_inside(values, low, high):
    try:
        claim("it", lambda: values, above=low, below=high)
    except AssertionError:
        assert not all(low < value < high for value in values)
    else:
        assert all(low < value < high for value in values)
