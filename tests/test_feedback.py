import math

import pytest
import torch

from course_lib.errors import InputError
from course_lib.grading import check, hint
from course_lib.grading.exercises import BY_NAME
from course_lib.grading.judge import judge
from tests.right_answers import RIGHT_ANSWERS

MISTAKES = [(exercise, mistake) for exercise in BY_NAME.values() for mistake in exercise.mistakes]
WITH_TENSORS = [
    name
    for name, exercise in BY_NAME.items()
    if any(torch.is_tensor(x) for x in next(iter(exercise.cases())).values())
]


@pytest.mark.parametrize("name", BY_NAME)
def test_a_right_answer_in_another_style_passes(name):
    result = judge(BY_NAME[name], RIGHT_ANSWERS[name])
    assert result.status == "pass", result.message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", WITH_TENSORS)
def test_a_right_answer_passes_in_any_float_type(name, dtype):
    def answer(*arguments):
        if dtype == torch.float32 and name != "steady_logp":  # whose model is float64
            arguments = [
                x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments
            ]
        return torch.as_tensor(BY_NAME[name].solution(*arguments)).to(dtype)

    result = judge(BY_NAME[name], answer)
    assert result.status == "pass", result.message


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("exercise", "mistake"), MISTAKES, ids=lambda item: item.name)
def test_each_known_mistake_is_caught_under_its_own_name(exercise, mistake):
    result = judge(exercise, mistake.version)
    assert (result.status, result.mistake) == ("fail", mistake.name), result.message


def test_a_failure_shows_a_small_input_and_both_answers():
    def wrong_from_three_tokens(logp, mask):
        return torch.where(mask > 0, logp, 0).sum(-1) + 0.5 * (logp.shape[-1] > 2)

    message = judge(BY_NAME["response_logp"], wrong_from_three_tokens).message
    assert "logp = [[[-1, -2, -4]]]" in message and "[[-2.5]]" in message and "[[-3]]" in message


def test_a_wrong_number_does_not_give_the_right_one_away():
    result = judge(BY_NAME["distance_left"], lambda: 0.5)
    assert result.status == "fail" and "0.3" not in result.message


def test_changing_an_argument_fails():
    result = judge(BY_NAME["response_logp"], lambda p, mask: p.masked_fill_(mask == 0, 0).sum(-1))
    assert result.status == "fail" and "changed its argument `p`" in result.message
    assert result.mistake == "input-changed-in-place"


@pytest.mark.parametrize(
    ("slip", "mistake"),
    [
        (torch.neg, "sign-flipped"),
        (lambda x: x / 2, "constant-factor"),
        (torch.detach, "gradient-cut"),
    ],
)
@pytest.mark.parametrize("name", ["ppo_loss", "dpo_loss", "distill_loss", "shaped_reward"])
def test_slips_that_any_answer_can_have(name, slip, mistake):
    exercise = BY_NAME[name]
    assert judge(exercise, lambda *a: slip(exercise.solution(*a))).mistake == mistake


def test_one_number_may_come_in_any_shape():
    exercise = BY_NAME["margin_loss"]
    assert judge(exercise, lambda *a: exercise.solution(*a)[None]).status == "pass"


def test_a_number_rounded_too_far_is_told_so():
    assert "three figures" in judge(BY_NAME["dpo_chance"], lambda: 0.31).message


def test_a_wrong_gradient_that_cancels_in_a_sum_is_found():
    def swapped(logp, mask):
        right = BY_NAME["response_logp"].solution(logp, mask)
        return right.detach() + (right - right.detach()).flip(1)

    assert "weighted 1, 2, 3" in judge(BY_NAME["response_logp"], swapped).message


def test_an_operation_that_pytorch_lacks_is_a_crash_and_not_a_stub():
    assert judge(BY_NAME["position_ids"], lambda mask: mask.softmax(-1)).status == "error"


def test_a_check_leaves_the_random_stream_and_the_default_type_alone():
    state, dtype = torch.get_rng_state(), torch.get_default_dtype()
    for name in ("steady_logp", "my_route"):
        judge(BY_NAME[name], RIGHT_ANSWERS[name])
    assert torch.equal(state, torch.get_rng_state()) and torch.get_default_dtype() == dtype


@pytest.mark.parametrize(("answer", "cause"), [(None, "`return` missing"), ("0.3", "a str")])
def test_an_answer_that_is_no_number(answer, cause):
    assert cause in judge(BY_NAME["distance_left"], lambda: answer).message


def test_a_crash_points_at_the_learners_line():
    def chance_right(p, beta):
        return math.sqrt(p) + math.sqrt(-beta)

    result = judge(BY_NAME["chance_right"], chance_right)
    assert result.status == "error" and "math.sqrt(-beta)" in result.message


def test_a_crash_in_a_helper_points_into_the_helper():
    def helper(beta):
        return math.log(-beta)

    message = judge(BY_NAME["chance_right"], lambda p, beta: helper(beta)).message
    assert "in `helper`" in message and "math.log(-beta)" in message


def test_check_and_hint_in_a_cell(capsys):
    def beta_for(p, goal):
        raise NotImplementedError

    check(beta_for)
    assert "still to do" in capsys.readouterr().out
    first, second, _ = BY_NAME["beta_for"].hints
    hint(beta_for)
    printed = capsys.readouterr().out
    assert first in printed and second not in printed
    hint(beta_for)
    assert second in capsys.readouterr().out


@pytest.mark.parametrize(("wrong", "cause"), [(0.5, "without calling"), (len, "called 'len'")])
def test_check_explains_its_own_misuse(wrong, cause):
    with pytest.raises(InputError, match=cause):
        check(wrong)
