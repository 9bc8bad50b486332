"""How a cause is declared, and which of the declared causes an audit names."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from torch import Tensor

from course_lib.audit.probes import Probe
from course_lib.audit.report import Audit, Cause
from course_lib.errors import InputError

Detector = Callable[[Probe], Tensor | bool]


@dataclass(frozen=True)
class Rule:
    cause: Cause
    detect: Detector
    symptom: str | None
    explains: Collection[str]
    last_resort: bool


RULES: dict[str, Rule] = {}


def cause(
    symptom: str | None, fix: str, explains: Collection[str] = (), last_resort: bool = False
) -> Callable[[Detector], Detector]:
    """Declare a cause. The detector's name is the cause's, and its docstring says what is wrong.

    symptom       when the detector runs: "end" if the loss misses π*, a check's name if that check
                  fails, or None for always
    explains      causes whose detectors this bug also sets off, and which are then not named
    last_resort   it is named only if no other cause of its symptom is found
    """

    def declare(detect: Detector) -> Detector:
        name, why = detect.__name__.replace("_", "-"), " ".join((detect.__doc__ or "").split())
        RULES[name] = Rule(Cause(name, why, fix), detect, symptom, explains, last_resort)
        return detect

    return declare


def diagnose(probe: Probe) -> Audit:
    """The probe's report with the loss's causes, in the order in which they were declared."""
    symptoms = [None, *(name for name, check in probe.report.checks.items() if check.failed)]
    if probe.report.verdict in ("other-beta", "elsewhere"):
        symptoms.append("end")
    found = []
    for rule in RULES.values():
        with contextlib.suppress(InputError):  # a loss may refuse a probe's unusual batch
            if rule.symptom in symptoms and rule.detect(probe):
                found.append(rule)
    explained = {name for rule in found for name in rule.explains}
    accounted_for = {rule.symptom for rule in found if not rule.last_resort}
    explained |= {r.cause.name for r in found if r.last_resort and r.symptom in accounted_for}
    found = [rule for rule in found if rule.cause.name not in explained]
    checks = dict(probe.report.checks)
    for rule in found:
        if rule.symptom == "off-policy":  # this check's own result names its cause
            checks[rule.symptom] = replace(checks[rule.symptom], cause=rule.cause.name)
    return replace(probe.report, checks=checks, causes=tuple(rule.cause for rule in found))
