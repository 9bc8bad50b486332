"""Each cause's detector and fix, and the rules by which causes are named."""

import pytest

from course_lib.audit import audit_loss, diagnosis
from course_lib.audit.checks import NAMES
from course_lib.audit.diagnosis import RULES, cause
from course_lib.errors import InputError
from tests.known_losses import AT_OTHER_BETA, ELSEWHERE, FIXES, RLOO

TWICE = AT_OTHER_BETA["twice"][0]
# These losses have a second bug, which the first one's fix is not meant to remove.
LEFT_OVER = {
    "normalised-across-prompts": ["divided-by-std"],
    "kl-clamped": ["k3-in-loss", "per-token-kl"],
}


def audited(loss, group=8):
    return audit_loss(loss, group=group, effort=0.3)


def names(report):
    return [found.name for found in report.causes]


def test_every_cause_is_complete_and_has_a_tested_fix():
    assert set(RULES) == set(FIXES)
    for rule in RULES.values():
        assert rule.cause.why and rule.cause.fix == rule.cause.mend
        assert rule.symptom in (None, "end", *NAMES) and set(rule.explains) <= set(RULES)


@pytest.mark.parametrize("name", FIXES)
def test_a_cause_is_named_until_its_fix_is_made(name):
    before, after = (audited(loss, 1 if name == "group-of-one" else 8) for loss in FIXES[name])
    assert name in names(before), before
    assert names(after) == LEFT_OVER.get(name, []), after
    assert after.verdict == "target" or name in LEFT_OVER


def test_a_cause_hides_those_that_it_explains():
    assert names(audited(ELSEWHERE["all negated"][0])) == ["reward-descended"]
    assert names(audited(FIXES["k1-in-loss"][0])) == ["k1-in-loss"]
    report = audited(FIXES["min-before-advantage"][0])
    assert names(report) == [report.checks["off-policy"].cause] == ["min-before-advantage"]


def test_a_new_cause_needs_its_symptom_and_displaces_the_last_resort(monkeypatch):
    monkeypatch.setattr(diagnosis, "RULES", dict(RULES))
    assert names(audited(TWICE)) == ["terms-scaled-unequally"]

    @cause("end", "do not.")
    def refused(probe):
        """Its batch is one that the loss refuses."""
        raise InputError("no")

    @cause("end", "halve it.")
    def always_found(probe):
        """A sentence
        on two lines."""
        return True

    report = audited(TWICE)
    assert names(report) == ["always-found"] and report.causes[0].why == "A sentence on two lines."
    assert names(audited(RLOO)) == []
