"""Which mistakes a failed attempt made: the fewest that account for what it does."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from course_lib.grading.attempt import Attempt
from course_lib.grading.exercise import Mistake
from course_lib.grading.exercises.inputs import redrawn
from course_lib.grading.explanation import Evidence, Explanation, Guess, together
from course_lib.grading.last_steps import last_steps
from course_lib.grading.outcome import alike, same_value


@dataclass(frozen=True)
class Diagnosis:
    """Each mistake's name and why it is wrong, and the case to show beside them."""

    mistakes: list[tuple[str, str]]
    shown_by: int


def recognise(attempt: Attempt) -> Diagnosis | None:
    in_place = _changed_in_place(attempt)
    if diagnosis := _agreed_on(_best_explanations(attempt)):
        return Diagnosis(diagnosis.mistakes + in_place, diagnosis.shown_by)
    # Alone, it is named only if it is all that is wrong with the input that is shown.
    first = attempt.failed[0]
    if in_place and alike(attempt.got[first], attempt.right[first], attempt.exercise.tolerance):
        return Diagnosis(in_place, first)
    return None


def _best_explanations(attempt: Attempt) -> list[Explanation]:
    """The simplest explanations that also hold on inputs that played no part in choosing them."""
    evidence = Evidence(attempt)
    fresh = cache(partial(_on_fresh_inputs, attempt))
    found: list[Explanation] = []
    for guesses in (_single_guesses, _double_guesses):
        for guess in guesses(evidence):
            explanation = evidence.explanation(guess)
            if explanation and fresh().allows(guess):
                found.append(explanation)
        if any(not one.unexplained and len(one.parts) == 1 for one in found):
            break
    if found and _ignores_its_inputs(attempt, fresh().attempt):
        # Many pairs of slips wipe out the result between them, and none is the likely cause.
        found = [one for one in found if len(one.guess.parts) < 2]
    return [one for one in found if _cost(one) == min(map(_cost, found))]


def _on_fresh_inputs(attempt: Attempt) -> Evidence:
    # What the learner prints should be about the inputs that a message can show.
    with redrawn(1), contextlib.redirect_stdout(io.StringIO()):
        return Evidence(Attempt(attempt.exercise, attempt.function))


def _ignores_its_inputs(attempt: Attempt, fresh: Attempt) -> bool:
    same = partial(same_value, tolerance=attempt.exercise.tolerance)
    return all(map(same, attempt.got, fresh.got)) and not all(map(same, attempt.right, fresh.right))


def _cost(explanation: Explanation) -> tuple[int, ...]:
    """Of two equally long explanations, the one that says more about the cause costs less."""
    is_general = explanation.guess.last_step is not None
    return explanation.unexplained, len(explanation.parts), len(explanation.numerical), is_general


def _single_guesses(evidence: Evidence) -> Iterator[Guess]:
    yield Guess()
    yield from (Guess((mistake,)) for mistake in evidence.known)
    yield from _with_last_steps(evidence, ())


def _double_guesses(evidence: Evidence) -> Iterator[Guess]:
    for mistake in evidence.known:
        yield from _with_last_steps(evidence, (mistake,))
    pairs = itertools.combinations(evidence.known, 2)
    yield from (Guess(pair) for pair in pairs if together(*pair))


def _with_last_steps(evidence: Evidence, mistakes: tuple[Mistake, ...]) -> Iterator[Guess]:
    if not evidence.attempt.cases[0]:  # one number fits any factor, which would also give it away
        return
    for place in itertools.islice(evidence.sound_places(mistakes), 1):
        pair = evidence.attempt.got[place], evidence.expected(mistakes, place)
        for step in last_steps(*pair):
            if step.combines or not mistakes:
                yield Guess(mistakes, step)


def _agreed_on(explanations: list[Explanation]) -> Diagnosis | None:
    """Where several fit equally well, only what they all say is known."""
    if not explanations:
        return None
    first, *others = ([(part.name, part.why) for part in one.parts] for one in explanations)
    common = [part for part in first if all(part in other for other in others)]
    return Diagnosis(common, explanations[0].shown_by) if common else None


def _changed_in_place(attempt: Attempt) -> list[tuple[str, str]]:
    changed = next((got.changed for got in attempt.got if got.changed), None)
    if changed is None:
        return []
    why = (
        f"It changed its argument `{changed}`, which the caller still needs. An operation such as "
        "`x *= y` or `x[i] = y` works in place: make a new tensor instead."
    )
    return [("input-changed-in-place", why)]
