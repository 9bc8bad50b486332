"""Grading one function."""

from course_lib.grading import wording
from course_lib.grading.attempt import Attempt
from course_lib.grading.diagnosis import recognise
from course_lib.grading.exercise import BrokenRuleError, Exercise, Function, Result


def judge(exercise: Exercise, function: Function) -> Result:
    if exercise.graded_by:
        return exercise.graded_by(function)
    name, attempt = exercise.name, Attempt(exercise, function)
    if wording.is_unwritten(attempt.got[0].error):
        return Result(name, "todo", wording.TO_DO)
    if not attempt.failed:
        checked = "values and gradients" if exercise.gradient else "values"
        praise = f"The right {checked} on all {len(attempt.cases)} inputs."
        return Result(name, "pass", praise if attempt.cases[0] else "That is right.")

    first = attempt.failed[0]
    error = attempt.got[first].error
    if isinstance(error, BrokenRuleError):
        return Result(name, "fail", str(error), error.mistake)
    if exercise.planted and attempt.behaves_like(attempt.outcomes_of(exercise.planted)):
        return Result(name, "todo", f"The bug is still there.\n\n{_evidence(attempt, first)}")
    diagnosis = recognise(attempt)
    if diagnosis is None:
        return Result(name, "error" if error else "fail", _evidence(attempt, first))
    why = wording.listed(diagnosis.mistakes)
    if attempt.cases[0]:
        why += f"\n\n{_evidence(attempt, diagnosis.shown_by)}"
    return Result(name, "fail", why, diagnosis.mistakes[0][0])


def _evidence(attempt: Attempt, place: int) -> str:
    exercise, case, got = attempt.exercise, attempt.cases[place], attempt.got[place]
    if got.error:
        return wording.given(exercise, case) + wording.crash(attempt.function, got.error)
    return wording.difference(exercise, case, got, attempt.right[place])
