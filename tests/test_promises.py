"""What passes meets its exercise's text, and no check demands what the text does not state."""

import json
import math
import re

import pytest
import torch

from course_lib.core import Route, Update
from course_lib.grading.exercises import BY_NAME, BY_NOTEBOOK
from course_lib.grading.exercises.shaped_rewards import shaped, spread
from course_lib.grading.judge import judge
from course_lib.grading.symptoms import is_extreme, is_finite
from course_lib.training import Run
from tests.conftest import ROOT
from tests.tiny_networks import tiny_gpt2_world

NUMBERS = [n for n, e in BY_NAME.items() if not e.graded_by and not next(iter(e.cases()))]


def text_of(name):
    (notebook,) = (key for key, listed in BY_NOTEBOOK.items() if BY_NAME[name] in listed)
    cells = json.loads((ROOT / "solutions" / f"{notebook}.ipynb").read_bytes())["cells"]
    sources = ["".join(cell["source"]) for cell in cells]
    return sources[next(i for i, source in enumerate(sources) if f"def {name}(" in source) - 1]


@pytest.mark.parametrize("name", BY_NAME)
def test_a_text_warns_of_gradients_and_of_extreme_inputs(name):
    exercise, text = BY_NAME[name], text_of(name)
    cases = list(exercise.cases())
    if name == "target_logp":  # which has "the same arguments"
        text += text_of("log_z")
    if exercise.gradient:
        assert "gradient" in text
    if any(map(is_extreme, cases)):
        assert re.search(
            r"huge|very large|any (finite|size|value)|badly|far from|0\.001|float32", text
        )
    if not all(map(is_finite, cases)):
        assert re.search(r"infty|NaN|rules some", text)


@pytest.mark.parametrize("name", NUMBERS)
def test_three_figures_are_enough(name):
    exercise = BY_NAME[name]
    assert judge(exercise, lambda: float(f"{exercise.solution():.3g}")).status == "pass"


def test_the_first_exercise_may_be_worked_in_odds():
    def chance_right(p, beta):
        return 1 / (1 + math.exp(-math.log(p / (1 - p)) - 1 / beta))

    assert judge(BY_NAME["chance_right"], chance_right).status == "pass"


def standardised(divided):
    def answer(reward, group):
        rows = reward.view(-1, group)
        same = rows.amax(1, True) == rows.amin(1, True)
        return divided(rows - rows.mean(1, True), rows.std(1, keepdim=True), same, rows).flatten()

    return answer


def with_group_baseline(logp, ref_logp):
    log_ratio = (logp - ref_logp).sum(-1).detach()
    return log_ratio + (log_ratio - log_ratio.mean()) * (logp - logp.detach()).sum(-1)


def clamped(name, limit):
    return lambda *arguments: BY_NAME[name].solution(*arguments).clamp(-limit, limit)


BROKEN_PROMISES = [
    ("grpo_advantage", standardised(lambda x, std, same, _: x / torch.where(same, 1.0, std))),
    ("grpo_advantage", standardised(lambda x, std, same, _: (x / (std + 5e-6)).where(~same, 0))),
    (
        "grpo_advantage",
        standardised(
            lambda x, std, _, r: (x / std).where(~r.isclose(r[:, :1]).all(1, True), 0),
        ),
    ),
    ("response_logp", lambda logp, mask: (logp.clamp_min(-1e9) * mask).sum(-1)),
    ("token_logp", lambda z, y: BY_NAME["token_logp"].solution(z.clamp_min(-500), y)),
    ("safe_kl", lambda p, q: (p.exp() * (p - q)).where(p.exp() > 1e-12, 0).sum(-1)),
    (
        "ranking_loss",
        lambda s: (
            -(s[:, :, None] - s[:, None]).double().sigmoid().log().triu(1).sum((1, 2))
            / math.comb(s.shape[1], 2)
        ),
    ),
    ("smoothed_dpo_loss", lambda m, flip: flip * m + (1 + (-m.double()).exp()).log()),
    (
        "capped_k3",
        lambda p, ref, cap: BY_NAME["capped_k3"].solution((p - ref).clamp(-60, 60), 0, cap),
    ),
    ("kl_loss", with_group_baseline),
    *(
        (name, clamped(name, 10))
        for name in [
            "grpo_advantage",
            "masked_whiten",
            "ppo_loss",
            "per_token_rewards",
            "discounted_gae",
            "partial_leave_one_out",
        ]
    ),
]


@pytest.mark.parametrize(("name", "answer"), BROKEN_PROMISES)
def test_an_answer_that_breaks_a_promise_of_its_text_fails(name, answer):
    assert judge(BY_NAME[name], answer).status == "fail"


def route_that(losses):
    def answer(policy, problem, group):
        batch = policy.sample(problem.prompts, group)
        ref_logp, reward = problem.reference.logp(batch), problem.reward(batch)
        yield from losses(
            lambda: policy.logp(batch),
            lambda logp: spread(shaped(logp, ref_logp, reward, problem.beta)),
        )

    return answer


def scores_once(score, loss):
    logp = score()
    yield loss(logp)
    yield loss(logp)


def makes_both_losses_first(score, loss):
    yield from [loss(score()), loss(score())]


def keeps_the_old_gradient(score, loss):
    old = score()
    yield loss(old)
    yield loss(score()) + 0 * old.sum()


def calls_backward(score, loss):
    logp = score()
    logp.sum().backward()
    yield loss(logp)


def keeps_a_detached_copy(score, loss):
    old = score()
    yield loss(old)
    yield loss(score()) + 0 * old.detach().sum()


def runs_on_a_network(answer):
    class Unchecked(Route):
        def step(self, policy, problem):
            return map(Update, answer(policy, problem, 8))

    try:
        Run(Unchecked(), tiny_gpt2_world(), steps=2).train(progress=False)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize(
    ("losses", "mistake"),
    [
        (scores_once, "stale-loss"),
        (keeps_the_old_gradient, "stale-loss"),
        (calls_backward, "differentiated-twice"),
        (keeps_a_detached_copy, None),
    ],
)
def test_the_capstone_passes_just_what_runs_on_a_network(losses, mistake):
    result = judge(BY_NAME["my_route"], route_that(losses))
    assert result.mistake == mistake
    assert (result.status == "pass") == runs_on_a_network(route_that(losses)) == (mistake is None)


def test_a_loss_made_before_an_update_is_stale_after_it():
    result = judge(BY_NAME["my_route"], route_that(makes_both_losses_first))
    assert result.mistake == "stale-loss" and "before an earlier update" in result.message


def test_a_capstone_with_the_toys_sizes_in_it_fails():
    def with_fixed_sizes(score, loss):
        yield loss(score().view(4, 16, -1))

    result = judge(BY_NAME["my_route"], route_that(with_fixed_sizes))
    assert result.status == "error" and "GPT-2" in result.message
