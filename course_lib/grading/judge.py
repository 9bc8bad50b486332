"""Grading one function."""

from course_lib.grading import wording
from course_lib.grading.attempt import Attempt
from course_lib.grading.exercise import Exercise, Function, Result
from course_lib.grading.recognise import recognise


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
    case, got = attempt.cases[first], attempt.got[first]
    if got.error:
        evidence = wording.given(exercise, case) + wording.crash(function, got.error)
    else:
        evidence = wording.difference(exercise, case, got, attempt.right[first])
    if exercise.planted and attempt.behaves_like(attempt.outcomes_of(exercise.planted)):
        return Result(name, "todo", f"The bug is still there.\n\n{evidence}")
    diagnosis = recognise(attempt)
    if diagnosis is None:
        return Result(name, "error" if got.error else "fail", evidence)
    mistake, why = diagnosis
    return Result(name, "fail", f"{why}\n\n{evidence}" if case else why, mistake)
