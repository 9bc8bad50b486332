"""A guess at what is wrong with an answer, and the test of that guess on an attempt's cases."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from course_lib.grading.attempt import Attempt
from course_lib.grading.exercise import Function, Mistake
from course_lib.grading.last_steps import LastStep
from course_lib.grading.outcome import Outcome, indistinguishable, outcome_of
from course_lib.grading.symptoms import Miss, is_extreme, is_finite

HUGE = 1e4  # a result this large comes from dividing by next to nothing


@dataclass(frozen=True)
class Guess:
    """The answer is right but for these mistakes, and then perhaps a slip in its last step."""

    mistakes: tuple[Mistake, ...] = ()
    last_step: LastStep | None = None

    @property
    def parts(self) -> list[Mistake | LastStep]:
        return [*self.mistakes, *([self.last_step] if self.last_step else [])]

    def without_each_part(self) -> Iterator["Guess"]:
        for mistake in self.mistakes:
            yield replace(self, mistakes=tuple(m for m in self.mistakes if m is not mistake))
        if self.last_step:
            yield replace(self, last_step=None)


@dataclass(frozen=True)
class Explanation:
    """A guess that held on every ordinary case, with the `numerical` mistakes seen on the others.

    `unexplained` counts the cases that are left. `shown_by` is the smallest failing case that it
    accounts for.
    """

    guess: Guess
    numerical: Sequence[Mistake]
    unexplained: int
    shown_by: int

    @property
    def parts(self) -> list[Mistake | LastStep]:
        return [*self.guess.parts, *self.numerical]


def together(first: Mistake, second: Mistake) -> Function | None:
    """Both mistakes in one function, if they replace different steps of one formula."""
    a, b = first.version, second.version
    if not (isinstance(a, partial) and isinstance(b, partial)):
        return None
    if a.func is not b.func or a.keywords.keys() & b.keywords.keys():
        return None
    return partial(a, **b.keywords)


class Evidence:
    """An attempt, ready to be compared with many guesses.

    A case is ordinary unless it is there to provoke overflow or rounding. Two spellings of one
    mistake may differ on those, so only the ordinary cases can rule a guess out.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        exercise = attempt.exercise
        symptoms = [mistake.symptom for mistake in exercise.mistakes if mistake.symptom]
        self.known = [mistake for mistake in exercise.mistakes if not mistake.symptom]
        if exercise.planted:
            why = "The bug that it started with is still there."
            self.known.append(Mistake("bug-still-there", why, exercise.planted))
        # Largest first: it is the likeliest to rule a guess out.
        self.ordinary = [
            place
            for place, case in reversed(list(enumerate(attempt.cases)))
            if is_finite(case) and not is_extreme(case) and not any(s.where(case) for s in symptoms)
        ]
        self._outcomes: dict[tuple[int, ...], Outcome] = {}

    def expected(self, mistakes: Sequence[Mistake], place: int) -> Outcome:
        if not mistakes:
            return self.attempt.right[place]
        key = (place, *map(id, mistakes))
        if key not in self._outcomes:
            version = together(*mistakes) if len(mistakes) > 1 else mistakes[0].version
            assert version is not None
            case = self.attempt.cases[place]
            with warnings.catch_warnings(action="ignore"):  # they are not about the learner's code
                self._outcomes[key] = outcome_of(self.attempt.exercise, version, case)
        return self._outcomes[key]

    def sound_places(self, mistakes: Sequence[Mistake]) -> Iterator[int]:
        """The ordinary cases on which these mistakes neither crash nor divide by 0."""
        for place in self.ordinary:
            if not self.attempt.cases[place] or _is_sound(self.expected(mistakes, place)):
                yield place

    def allows(self, guess: Guess) -> bool:
        return all(self._agrees(guess, place) for place in self.sound_places(guess.mistakes))

    def explanation(self, guess: Guess) -> Explanation | None:
        if not self.allows(guess):
            return None
        places = range(len(self.attempt.cases))
        agreed = [place for place in places if self._agrees(guess, place)]
        misses = {place: self._miss(guess, place) for place in places if place not in agreed}
        numerical, covered = self._numerical(misses)
        unexplained = len(misses) - len(covered)
        # Two crashes are no evidence of a common cause, and nor is a special case if others differ.
        sound = self.sound_places(guess.mistakes) if unexplained else agreed
        telling = [place for place in sound if self.attempt.got[place].value is not None]
        for rest in guess.without_each_part():
            if all(self._agrees(rest, place) for place in telling):
                return None
        if unexplained and not guess.parts:
            return None
        shown = set(self.attempt.failed) & set(telling if guess.parts else covered)
        return Explanation(guess, numerical, unexplained, min(shown)) if shown else None

    def _numerical(self, misses: dict[int, Miss]) -> tuple[list[Mistake], set[int]]:
        """The mistakes whose symptoms these misses have, and the cases that they account for."""
        shown = []
        for mistake in self.attempt.exercise.mistakes:
            if symptom := mistake.symptom:
                theirs = {place for place, miss in misses.items() if symptom.where(miss.case)}
                if theirs and symptom.shows([misses[place] for place in theirs]):
                    shown.append((mistake, theirs, sum(map(symptom.where, self.attempt.cases))))
        # One gives way to another that accounts for more, or for as much with a narrower cause.
        kept = [
            (mistake, theirs)
            for mistake, theirs, reach in shown
            if not any(
                theirs < more or (theirs == more and less < reach) for _, more, less in shown
            )
        ]
        covered = [place for _, theirs in kept for place in theirs]
        if sorted(covered) != sorted(misses):
            return [], set()
        return [mistake for mistake, _ in kept], set(covered)

    def _miss(self, guess: Guess, place: int) -> Miss:
        pair = self.attempt.got[place], self.expected(guess.mistakes, place)
        if guess.last_step:
            pair = guess.last_step.allowed_for(*pair)
        return Miss(self.attempt.cases[place], *pair)

    def _agrees(self, guess: Guess, place: int) -> bool:
        case, got, expected = self._miss(guess, place)
        if guess.mistakes and not case:
            return _is_same_number(got, expected)
        return indistinguishable(got, expected, self.attempt.exercise.tolerance)


def _is_sound(outcome: Outcome) -> bool:
    numbers = [outcome.value, *outcome.gradients.values()]
    return all(x is not None and (x.abs() < HUGE).all() for x in numbers)


def _is_same_number(got: Outcome, expected: Outcome) -> bool:
    """In full, or to three figures. One number is little evidence, so being near is not enough."""
    if got.value is None or expected.value is None or got.value.numel() != 1:
        return False
    mine, theirs = got.value.item(), expected.value.item()
    forms = theirs, float(f"{theirs:.3g}")
    return any(math.isclose(mine, form, rel_tol=5e-4, abs_tol=1e-9) for form in forms)
