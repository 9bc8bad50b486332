"""A mistake is named only if the answer behaves as that mistake does."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from course_lib.grading.attempt import Attempt
from course_lib.grading.diagnosis import recognise
from course_lib.grading.exercise import Exercise, Mistake
from course_lib.grading.exercises import BY_NAME
from course_lib.grading.exercises.inputs import draws, redrawn
from course_lib.grading.explanation import Evidence, together
from course_lib.grading.judge import judge
from course_lib.grading.outcome import indistinguishable

COMPARED = [name for name, exercise in BY_NAME.items() if not exercise.graded_by]
FUNCTIONS = [name for name in COMPARED if next(iter(BY_NAME[name].cases()))]


def names_given(name, answer):
    diagnosis = recognise(Attempt(BY_NAME[name], answer))
    return [mistake for mistake, _ in diagnosis.mistakes] if diagnosis else []


@pytest.mark.parametrize("name", COMPARED)
def test_the_cases_tell_every_two_mistakes_apart(name):
    exercise = BY_NAME[name]
    evidence = Evidence(Attempt(exercise, exercise.solution))
    # At twice the tolerance, no answer can be close to both.
    same = [
        (a.name, a.why, b.name, b.why)
        for a, b in itertools.combinations(exercise.mistakes, 2)
        if all(
            indistinguishable(
                evidence.expected([a], place), evidence.expected([b], place), 2 * exercise.tolerance
            )
            for place in reversed(range(len(evidence.attempt.cases)))
        )
    ]
    assert not same


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_with_no_step_replaced_is_the_solution(name):
    exercise = BY_NAME[name]
    formulas = {m.version.func for m in exercise.mistakes if hasattr(m.version, "func")}
    assert formulas
    for formula, round_ in itertools.product(formulas, range(3)):
        with redrawn(round_):
            assert not Attempt(exercise, formula).failed


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_slips_at_once_are_named_or_else_behave_as_what_is_named(name):
    exercise = BY_NAME[name]
    exact = [mistake for mistake in exercise.mistakes if not mistake.symptom]
    pairs = [pair for pair in itertools.combinations(exact, 2) if together(*pair)]
    both_named = 0
    for pair in random.Random(0).sample(pairs, min(4, len(pairs))):
        attempt = Attempt(exercise, together(*pair))
        diagnosis = recognise(attempt) if attempt.failed else None
        said = diagnosis.mistakes if diagnosis else []
        both_named += {why for _, why in said} == {mistake.why for mistake in pair}
        alone = [mistake for mistake in exact if [(mistake.name, mistake.why)] == said]
        if alone and not set(alone) & set(pair):
            with redrawn(5):
                unseen = Attempt(exercise, attempt.function)
            assert any(unseen.behaves_like(unseen.outcomes_of(m.version)) for m in alone), pair
    assert both_named or not pairs


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_failure_that_is_like_no_mistake_is_never_named(name):
    """On the cases of each mistake that has a symptom, and then on all of them."""
    exercise, rng = BY_NAME[name], random.Random(name)
    names = list(next(iter(exercise.cases())))

    def crashes(right):
        raise TypeError("unsupported operand")

    def is_garbled(right):
        right = torch.as_tensor(right).double()
        return right + 1 + torch.tensor([rng.random() for _ in range(right.numel())]).view_as(right)

    wheres = {mistake.symptom.where for mistake in exercise.mistakes if mistake.symptom}
    faults = [(where, crashes) for where in wheres]
    for where, fault in [*faults, (bool, crashes), (bool, is_garbled)]:

        def answer(*arguments, where=where, fault=fault):
            right = exercise.solution(*arguments)
            return fault(right) if where(dict(zip(names, arguments, strict=True))) else right

        result = judge(exercise, answer)
        assert result.status != "pass" and result.mistake is None, result.message
        assert "Given" in result.message


def group_by_group(if_equal):
    def answer(reward, group):
        parts = reward.split(group)
        return torch.cat(
            [if_equal(r) if r.max() == r.min() else (r - r.mean()) / r.std() for r in parts]
        )

    return answer


@pytest.mark.parametrize(
    ("if_equal", "names"),
    [
        (lambda r: r, ["constant-group-unchanged"]),
        (lambda r: torch.zeros(r), []),  # a TypeError
        (torch.ones_like, []),
        (lambda r: (r - r) / 0, ["zero-over-zero"]),
    ],
)
def test_an_equal_group_is_zero_over_zero_only_if_it_is(if_equal, names):
    assert names_given("grpo_advantage", group_by_group(if_equal)) == names


def scored_one_past(index_of, then_masked=False):
    def answer(reward, drift, mask, beta):
        paid = -beta * drift * mask
        for place in itertools.product(*map(range, reward.shape)):
            past = int(mask[place].nonzero().max()) + 1
            paid[place][index_of(past, mask.shape[-1])] += reward[place]
        return paid * mask if then_masked else paid

    return answer


@pytest.mark.parametrize(
    ("answer", "name"),
    [
        (scored_one_past(lambda past, width: past), "reward-past-last-token"),
        (scored_one_past(lambda past, width: slice(past, past + 1)), "reward-past-last-token"),
        (scored_one_past(lambda past, width: min(past, width - 1)), "reward-past-last-token"),
        (scored_one_past(lambda past, width: past % width), "reward-past-last-token"),
        (scored_one_past(lambda past, width: slice(past, past + 1), True), "reward-missing"),
        (scored_one_past(lambda past, w: min(past, w - 1), True), "reward-lost-before-padding"),
    ],
)
def test_a_score_one_slot_past_the_last_token(answer, name):
    assert names_given("per_token_rewards", answer) == [name]


def test_a_slip_in_one_statistic_with_a_second_slip_and_a_third_in_the_rounding():
    def answer(reward, group):
        rows = reward.view(-1, group)
        return ((rows - rows.mean(1, True)) / (reward.std(correction=0) + 1e-9)).flatten()

    result = judge(BY_NAME["grpo_advantage"], answer)
    assert result.mistake == "normalised-across-prompts"
    assert "The mean is each group's own" in result.message and "population-std" in result.message


@pytest.mark.parametrize(
    ("last_step", "name"),
    [
        (torch.neg, "sign-flipped"),
        (lambda x: 3 * x, "constant-factor"),
        (torch.detach, "gradient-cut"),
        (torch.mean, "reduced-too-far"),
        (lambda x: x[:, None], "wrong-shape"),
    ],
)
def test_a_known_mistake_with_a_slip_in_the_last_step(last_step, name):
    def answer(logp, ref_logp, mask, beta):
        chosen, rejected = (beta * logp * mask).sum(2).T
        return last_step(torch.nn.functional.softplus(rejected - chosen))

    assert names_given("dpo_loss", answer) == ["reference-left-out", name]


def test_an_offset_is_named_only_alone():
    right = BY_NAME["position_ids"].solution
    assert names_given("position_ids", lambda mask: right(mask) + 2) == ["constant-offset"]
    assert names_given("position_ids", lambda mask: (mask.cumsum(-1) - 2) * mask) == []


@pytest.mark.parametrize("name", ["response_logp", "token_logp", "distill_loss", "my_advantages"])
def test_a_result_of_zero_is_not_put_down_to_two_slips(name):
    assert names_given(name, lambda *a: 0 * BY_NAME[name].solution(*a)) == []


def test_the_clip_does_not_hide_which_goal_a_controller_uses():
    def answer(beta, logp, old_logp, ref_logp, target_kl, horizon):
        return BY_NAME["next_beta"].solution(beta, logp, old_logp, ref_logp, beta, horizon)

    assert names_given("next_beta", answer) == []


@pytest.mark.parametrize(("number", "names"), [(0.534, ["value-not-gradient"]), (0.533, [])])
def test_a_number_is_named_only_if_it_is_the_mistakes_to_three_figures(number, names):
    assert names_given("k3_slope", lambda: number) == names


DOUBLE = Exercise(
    "double",
    solution=lambda x: 2 * x,
    cases=lambda: ({"x": draw.normal()} for draw in draws(2)),
    hints=[],
    mistakes=[Mistake("squared", "It squares.", torch.square)],
)


def test_a_likeness_that_ends_on_fresh_inputs_is_not_named():
    seen = [case["x"] for case in DOUBLE.cases()]

    def answer(x):
        return x.square() if any(torch.equal(x, other) for other in seen) else x.exp()

    assert judge(DOUBLE, torch.square).mistake == "squared"
    assert judge(DOUBLE, answer).mistake is None


def test_of_two_mistakes_that_fit_equally_well_neither_is_named():
    twin = Mistake("times-itself", "It multiplies.", lambda x: x * x)
    assert judge(replace(DOUBLE, mistakes=[*DOUBLE.mistakes, twin]), torch.square).mistake is None
