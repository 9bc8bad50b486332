"""Which mistake a failed attempt made: one of the exercise's own, or a slip that any can have."""

import torch
from torch import Tensor

from course_lib.grading.attempt import Attempt
from course_lib.grading.exercise import Inputs
from course_lib.grading.outcome import alike, close, same_value

Diagnosis = tuple[str, str]  # a name, and why it is wrong
EXTREME = 50  # an input this large is there to provoke an overflow


def recognise(attempt: Attempt) -> Diagnosis | None:
    return _changed_in_place(attempt) or _known(attempt) or _cut(attempt) or _scaled(attempt)


def _known(attempt: Attempt) -> Diagnosis | None:
    known = [
        (mistake, attempt.outcomes_of(mistake.version)) for mistake in attempt.exercise.mistakes
    ]
    for mistake, theirs in known:
        if attempt.behaves_like(theirs):
            return mistake.name, mistake.why
    # The same mistake, in code that also copes differently with the extremes.
    plain = [i for i, case in enumerate(attempt.cases) if _is_plain(case)]
    for mistake, theirs in known:
        if set(plain) & set(attempt.failures(theirs)) and attempt.agrees(theirs, plain):
            return mistake.name, mistake.why
    for mistake, theirs in known:
        if mistake.numerical and set(attempt.failed) <= set(attempt.failures(theirs)):
            return mistake.name, mistake.why
    return None


def _is_plain(case: Inputs) -> bool:
    tensors = [value for value in case.values() if isinstance(value, Tensor)]
    sizes = (x[x != 0].double().abs() for x in tensors)
    in_range = all(((size <= EXTREME) & (size >= 1e-4)).all() for size in sizes)
    return in_range and all(x.dtype != torch.float32 for x in tensors)


def _changed_in_place(attempt: Attempt) -> Diagnosis | None:
    """Only if that is the first thing wrong, so that the input shown goes with the name."""
    got, right = attempt.got[attempt.failed[0]], attempt.right[attempt.failed[0]]
    if not got.changed or not alike(got, right, attempt.exercise.tolerance):
        return None
    return "input-changed-in-place", (
        f"It changed its argument `{got.changed}`, which the caller still needs. An operation "
        "such as `x *= y` or `x[i] = y` works in place: make a new tensor instead."
    )


def _cut(attempt: Attempt) -> Diagnosis | None:
    pairs = zip(attempt.got, attempt.right, strict=True)
    tolerance = attempt.exercise.tolerance
    if attempt.exercise.gradient and all(
        same_value(got, right, tolerance) and not got.has_gradient for got, right in pairs
    ):
        return "gradient-cut", (
            "The result has no gradient, so nothing could be trained through it. Look for "
            "`.detach()`, `.item()`, `torch.no_grad()` or `torch.tensor(...)`."
        )
    return None


def _scaled(attempt: Attempt) -> Diagnosis | None:
    """Right but for one factor. In a question with one number, that would give the number away."""
    pairs = [
        (got.value, right.value) for got, right in zip(attempt.got, attempt.right, strict=True)
    ]
    if len(pairs) == 1 or any(a is None or b is None or a.shape != b.shape for a, b in pairs):
        return None
    mine, right = (
        torch.cat([value.flatten() for value in side]) for side in zip(*pairs, strict=True)
    )
    largest = right.nan_to_num(0, 0, 0).abs().argmax()
    factor = (mine[largest] / right[largest]).item()
    if not 0 < abs(factor) < 1e9 or abs(factor - 1) < 0.01 or not close(mine / factor, right, 1e-3):
        return None
    if abs(factor + 1) < 0.01:
        return "sign-flipped", (
            "Every value has the wrong sign. Check the order of a subtraction, and remember that "
            "a loss is minimised where an objective is maximised."
        )
    return "constant-factor", f"Every value is {factor:.3g} times the right one."
