"""Exercises for chapter 09: rejection sampling, and weighting in its place."""

from collections.abc import Iterator
from math import exp

import torch
from torch import Tensor

from course_lib.core import Route, World
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug
from course_lib.grading.exercises.distillation import distill_loss
from course_lib.grading.exercises.inputs import draws, floats
from course_lib.grading.exercises.plugs import OneUpdate, Sampled
from course_lib.routes import Rejection

KEPT = 0.02 + 0.98 * exp(-5)

proposals_needed = Exercise(
    "proposals_needed",
    solution=lambda: 1000 / KEPT,
    tolerance=0.003,
    hints=[
        "A right answer is always kept. With what chance is a wrong one?",
        "The acceptance rate is the average of those two chances, under the reference.",
    ],
    mistakes=[
        Mistake(
            "wrong-answers-never-kept",
            "That counts only the right answers. π* has some wrong ones too, and they are kept "
            "with the chance exp((0 − 1)/β).",
            lambda: 1000 / 0.02,
        ),
        Mistake(
            "right-answers-left-out",
            "That uses the chance of keeping a wrong answer. The right ones are always kept.",
            lambda: 1000 / exp(-5),
        ),
        Mistake(
            "rate-not-count",
            "That is the acceptance rate. How many proposals does it take to keep 1,000?",
            lambda: KEPT,
        ),
        Mistake(
            "top-reward-not-subtracted",
            "A chance cannot exceed 1. It is exp((r − 1)/β), since the top reward is 1.",
            lambda: 1000 / (KEPT * exp(5)),
        ),
        Mistake(
            "beta-multiplies",
            "The reward is divided by β, not multiplied.",
            lambda: 1000 / (0.02 + 0.98 * exp(-0.2)),
        ),
        Mistake(
            "one-not-a-thousand",
            "That is how many it takes to keep one.",
            lambda: 1 / KEPT,
        ),
    ],
)


def below_top(log_weight: Tensor) -> Tensor:
    return (log_weight - log_weight.amax(-1, True)).exp()


def proposed() -> Iterator[Inputs]:
    for reward, p_ref, p, beta in [
        ([[0, 1]], [[0.8, 0.2]], [[0.8, 0.2]], 0.5),
        ([[0, 1]], [[0.8, 0.2]], [[0.5, 0.5]], 0.5),
        ([[0, 1]], [[0.8, 0.2]], [[0.1, 0.9]], 0.5),
    ]:
        logps = {"ref_logp": floats(p_ref).log(), "proposal_logp": floats(p).log()}
        yield {"reward": floats(reward)} | logps | {"beta": beta}
    even = floats([[0.5, 0.5]]).log()
    yield {
        "reward": floats([[500, 499]]),
        "ref_logp": even,
        "proposal_logp": even.clone(),
        "beta": 0.5,
    }
    for draw in draws(2, least=2):
        logps = {"ref_logp": draw.logp(), "proposal_logp": draw.logp()}
        yield {"reward": draw.normal()} | logps | {"beta": draw.choice(0.7, 2.0)}


def with_acceptance(answer: Function, *_: object) -> Route:
    def acceptance(reward: Tensor, _: object, beta: float) -> Tensor:
        return answer(reward, torch.zeros_like(reward), torch.zeros_like(reward), beta)

    return Rejection(acceptance=acceptance, batch_size=512)


acceptance_chance = Exercise(
    "acceptance_chance",
    solution=lambda r, ref, q, beta: below_top(ref + r / beta - q),
    cases=proposed,
    plug=Plug(with_acceptance),
    hints=[
        "A response is drawn and kept with the chance q × a. That must be in proportion to "
        "π_ref × exp(r/β).",
        "So a is in proportion to π_ref × exp(r/β) / q. Work with its log.",
        "Scale each prompt's row so that its largest chance is exactly 1.",
    ],
    mistakes=[
        Mistake(
            "proposal-ignored",
            "That is right when the proposals come from the reference. From q, it gives "
            "q × exp(r/β), which applies the reward on top of what q has already learned.",
            lambda r, ref, q, beta: below_top(r / beta),
        ),
        Mistake(
            "ratio-upside-down",
            "A response that q proposes too often should be kept less often, so q divides.",
            lambda r, ref, q, beta: below_top(q + r / beta - ref),
        ),
        Mistake(
            "top-taken-across-prompts",
            "One maximum serves all the prompts. The samples are still exact, but a prompt with "
            "low rewards throws away far more than it need.",
            lambda r, ref, q, beta: below_top((ref + r / beta - q).flatten()).view_as(r),
        ),
        Mistake(
            "chances-sum-to-one",
            "These add up to 1, but they are separate coin tosses. Scale the largest to 1, and "
            "far more is kept.",
            lambda r, ref, q, beta: (ref + r / beta - q).softmax(-1),
        ),
        Mistake(
            "scaled-by-top-reward",
            "The largest reward no longer marks the largest weight, since the ratio varies too.",
            lambda r, ref, q, beta: below_top(r / beta) * (ref - q).exp(),
        ),
        Mistake(
            "beta-multiplies",
            "The reward is divided by β, not multiplied.",
            lambda r, ref, q, beta: below_top(ref + r * beta - q),
        ),
        Mistake(
            "exp-overflow",
            "Right on paper, but exp(r/β) overflows. Subtract the largest log before the exp.",
            lambda r, ref, q, b: (ref + r / b - q).exp() / (ref + r / b - q).exp().amax(-1, True),
            numerical=True,
        ),
        Mistake(
            "chances-cut-off",
            "Cutting the chances off at 1 changes their proportions, so the kept responses no "
            "longer follow π*. Scale them all instead.",
            lambda r, ref, q, beta: (ref + r / beta - q).exp().clamp_max(1),
        ),
        Mistake(
            "log-not-probability",
            "These are the logs of the chances.",
            lambda r, ref, q, beta: below_top(ref + r / beta - q).log(),
        ),
    ],
)


def imitated(logp: Tensor, weights: Tensor) -> Tensor:
    return -(weights * logp).sum(-1).mean()


def rewarded_samples() -> Iterator[Inputs]:
    yield {"logp": floats([[-1, -2]]), "reward": floats([[0, 1]]), "beta": 0.5}
    yield {"logp": floats([[-1, -2]]), "reward": floats([[500, 499]]), "beta": 0.5}
    for draw in draws(2, least=2):
        yield {"logp": draw.token_logp(), "reward": draw.normal(), "beta": draw.choice(0.3, 2.0)}


def with_weights(answer: Function, world: World, _: float) -> Route:
    def loss(sampled: Sampled) -> Tensor:
        return answer(sampled.logp.sum(-1), sampled.reward, sampled.beta)

    return OneUpdate(loss, group=512, from_reference=True)


weighted_imitation_loss = Exercise(
    "weighted_imitation_loss",
    solution=lambda logp, r, beta: imitated(logp, (r / beta).softmax(-1)),
    planted=lambda logp, r, beta: imitated(logp, (r / beta).softmax(0)),
    cases=rewarded_samples,
    gradient=["logp"],
    plug=Plug(with_weights),
    hints=[
        "With a single prompt, what are the weights?",
        "The weights stand for π*, which adds up to 1 over the responses to one prompt.",
    ],
    mistakes=[
        Mistake(
            "normalised-across-prompts",
            "The weights now add up to 1 over the whole batch, so the easy prompts get nearly "
            "all of them. Each prompt has its own Z.",
            lambda logp, r, beta: imitated(logp, (r / beta).flatten().softmax(0).view_as(r)),
        ),
        Mistake(
            "not-normalised",
            "Without Z the weights are far larger on easy prompts, and can overflow.",
            lambda logp, r, beta: imitated(logp, (r / beta).exp()),
        ),
        Mistake(
            "exp-overflow",
            "Right on paper, but exp(r/β) overflows. `softmax` subtracts the largest first.",
            lambda logp, r, b: imitated(logp, (r / b).exp() / (r / b).exp().sum(-1, True)),
            numerical=True,
        ),
    ],
)

EXERCISES = [proposals_needed, acceptance_chance, weighted_imitation_loss, distill_loss]
