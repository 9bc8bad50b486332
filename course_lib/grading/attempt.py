"""A function's outcomes on all of an exercise's cases, beside the solution's."""

from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs
from course_lib.grading.outcome import Outcome, alike, indistinguishable, outcome_of


class Attempt:
    """The cases are in order of size, so `failed[0]` is the smallest on which it is wrong."""

    def __init__(self, exercise: Exercise, function: Function) -> None:
        self.exercise, self.function = exercise, function
        self.cases = sorted(exercise.cases(), key=_size)
        self.right = self.outcomes_of(exercise.solution)
        for case, right in zip(self.cases, self.right, strict=True):
            if right.value is None:
                raise RuntimeError(f"The solution of {exercise.name} fails {case}") from right.error
        self.got = self.outcomes_of(function)
        self.failed = self.failures(self.got)

    def outcomes_of(self, function: Function) -> list[Outcome]:
        return [outcome_of(self.exercise, function, case) for case in self.cases]

    def failures(self, outcomes: list[Outcome]) -> list[int]:
        return [
            i
            for i, (got, right) in enumerate(zip(outcomes, self.right, strict=True))
            if got.changed or not alike(got, right, self.exercise.tolerance)
        ]

    def behaves_like(self, theirs: list[Outcome]) -> bool:
        return all(
            indistinguishable(got, other, self.exercise.tolerance)
            for got, other in zip(self.got, theirs, strict=True)
        )


def _size(case: Inputs) -> int:
    return sum(value.numel() for value in case.values() if isinstance(value, Tensor))
