"""How overflow and rounding show. What they return depends on how a formula is spelled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from course_lib.grading.exercise import Inputs, Symptom
from course_lib.grading.outcome import Outcome, shaped_as

EXTREME = 50  # an input this large is there to provoke an overflow
UNDERFLOWS = 80  # float32's exp of minus a little more than this is 0


class Miss(NamedTuple):
    case: Inputs
    got: Outcome
    expected: Outcome

    def wrong_entries(self) -> tuple[Tensor, Tensor] | None:
        """What it got and what was expected, where they differ. None if they cannot be paired."""
        got, expected = shaped_as(self.got.value, self.expected.value), self.expected.value
        if got is None or expected is None or got.shape != expected.shape:
            return None
        wrong = ~torch.isclose(got, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
        return got[wrong], expected[wrong]


def is_extreme(case: Inputs) -> bool:
    sizes = (x[x.isfinite()].abs() for x in _float_tensors(case))
    return any((size >= EXTREME).any() for size in sizes) or case.get("beta", 1) <= 1 / EXTREME


def is_finite(case: Inputs) -> bool:
    return all(x.isfinite().all() for x in _float_tensors(case))


def _float_tensors(case: Inputs) -> list[Tensor]:
    return [x for x in case.values() if isinstance(x, Tensor) and x.is_floating_point()]


def _has_finite_gradient(outcome: Outcome) -> bool:
    return all(gradient.isfinite().all() for gradient in outcome.gradients.values())


def _has_right_value(miss: Miss) -> bool:
    wrong = miss.wrong_entries()
    return wrong is not None and not wrong[0].numel()


def blows_up(miss: Miss) -> bool:
    """NaN or ∞, or the error that plain Python raises in their place."""
    if error := miss.got.error:
        return isinstance(error, ArithmeticError) or "math domain" in str(error)
    wrong = miss.wrong_entries()
    return wrong is not None and (not wrong[0].isfinite().all() or has_nan_gradient(miss))


def has_nan_gradient(miss: Miss) -> bool:
    return _has_right_value(miss) and not _has_finite_gradient(miss.got)


def has_other_slope(miss: Miss) -> bool:
    return _has_right_value(miss) and miss.got.has_gradient and _has_finite_gradient(miss.got)


def underflows(miss: Miss) -> bool:
    """Only the logs of tiny probabilities are lost."""
    wrong = miss.wrong_entries()
    if wrong is None or not blows_up(miss):
        return False
    return bool((wrong[0].isinf() & (wrong[1].abs() > UNDERFLOWS)).all())


def falls_short(miss: Miss) -> bool:
    """It has the right sign, and stops growing too soon."""
    wrong = miss.wrong_entries()
    if wrong is None:
        return False
    share = wrong[0] / wrong[1]
    return share.numel() > 0 and bool(((share > 0) & (share < 1)).all())


def is_a_number(miss: Miss) -> bool:
    wrong = miss.wrong_entries()
    return wrong is not None and bool(wrong[0].isfinite().all())


def always(shows: Callable[[Miss], bool]) -> Callable[[Sequence[Miss]], bool]:
    return lambda misses: all(map(shows, misses))


BLOWS_UP = Symptom(is_extreme, always(blows_up))
UNDERFLOW = Symptom(is_extreme, always(underflows))
OVERFLOW = Symptom(
    is_extreme, lambda misses: BLOWS_UP.shows(misses) and not UNDERFLOW.shows(misses)
)
FLOORED = Symptom(is_extreme, always(falls_short))
