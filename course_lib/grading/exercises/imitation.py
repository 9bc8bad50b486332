"""Exercises for chapter 09: rejection sampling, and weighting in its place."""

from collections.abc import Iterator
from functools import partial
from math import exp
from operator import add, sub, truediv

import torch
from torch import Tensor

from course_lib.core import Route, World
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug, slips_of
from course_lib.grading.exercises.distillation import distill_loss
from course_lib.grading.exercises.inputs import draws, floats
from course_lib.grading.exercises.plugs import OneUpdate, Sampled
from course_lib.grading.exercises.slips import beta_slips, log_total, overflows, same
from course_lib.grading.symptoms import BLOWS_UP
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
            "The reward is multiplied by β. It should be divided.",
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


def accepted(
    reward: Tensor,
    ref_logp: Tensor,
    proposal_logp: Tensor,
    beta: float,
    *,
    exponent: Function = truediv,
    log_ratio: Function = sub,
    top: Function = lambda x: x.amax(-1, True),
    result: Function = torch.exp,
) -> Tensor:
    log_weight = log_ratio(ref_logp, proposal_logp) + exponent(reward, beta)
    return result(log_weight - top(log_weight))


slip = slips_of(accepted)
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
        slip(
            "proposal-ignored",
            "That is right when the proposals come from the reference. From q, it gives "
            "q × exp(r/β), which applies the reward on top of what q has already learned.",
            log_ratio=lambda ref, q: 0,
        ),
        slip(
            "proposal-ignored",
            "The chances are in proportion to π* itself. A response must be drawn from q first, "
            "so divide by q.",
            log_ratio=lambda ref, q: ref,
        ),
        slip(
            "reference-left-out",
            "π_ref is missing. π* is in proportion to π_ref × exp(r/β).",
            log_ratio=lambda ref, q: -q,
        ),
        slip(
            "ratio-upside-down",
            "A response that q proposes too often should be kept less often, so q divides.",
            log_ratio=lambda ref, q: q - ref,
        ),
        slip(
            "proposal-multiplies",
            "The weight is multiplied by q. A response that q proposes too often should be kept "
            "less often.",
            log_ratio=add,
        ),
        slip(
            "top-taken-across-prompts",
            "One maximum serves all the prompts. The samples are still exact, but a prompt with "
            "low rewards throws away far more than it need.",
            top=torch.max,
        ),
        slip(
            "wrong-axis",
            "The maximum is taken across the prompts. It should be taken over each prompt's "
            "responses.",
            top=lambda x: x.amax(0, True),
        ),
        slip(
            "maximum-broadcast-across",
            "The maximum has shape (prompt), so it lines up with the response axis. Keep its axis.",
            top=lambda x: x.amax(-1),
        ),
        slip(
            "chances-sum-to-one",
            "These add up to 1, but they are separate coin tosses. Scale the largest to 1, and "
            "far more is kept.",
            top=log_total,
        ),
        Mistake(
            "scaled-by-top-reward",
            "The largest reward no longer marks the largest weight, since the ratio varies too.",
            lambda r, ref, q, beta: below_top(r / beta) * (ref - q).exp(),
        ),
        Mistake(
            "scaled-by-top-reward",
            "The weights are scaled by the largest reward and then cut off at 1. The largest "
            "reward no longer marks the largest weight.",
            lambda r, ref, q, beta: (below_top(r / beta) * (ref - q).exp()).clamp_max(1),
        ),
        *beta_slips(slip),
        Mistake(
            "exp-overflow",
            "Right on paper, but where r/β is huge it gives NaN or ∞. Subtract the largest log "
            "before the exp.",
            lambda r, ref, q, b: (ref + r / b - q).exp() / (ref + r / b - q).exp().amax(-1, True),
            BLOWS_UP,
        ),
        slip(
            "chances-cut-off",
            "Cutting the chances off at 1 changes their proportions, so the kept responses no "
            "longer follow π*. Scale them all instead.",
            top=torch.zeros_like,
            result=lambda x: x.exp().clamp_max(1),
        ),
        Mistake(
            "chances-cut-off",
            "That is π*/q, cut off at 1. Cutting changes the proportions, so the kept responses "
            "no longer follow π*. Scale them all instead.",
            lambda r, ref, q, beta: ((ref + r / beta).log_softmax(-1) - q).exp().clamp_max(1),
        ),
        slip(
            "not-scaled",
            "These are the weights, and they can exceed 1. Scale each prompt's largest to 1.",
            top=torch.zeros_like,
        ),
        slip("log-not-probability", "These are the logs of the chances.", result=same),
        Mistake(
            "bounded-apart",
            "The reward's factor and the ratio are each scaled to 1 apart. The samples are exact, "
            "but fewer are kept than could be. Scale their product.",
            lambda r, ref, q, beta: below_top(r / beta) * below_top(ref - q),
        ),
    ],
)


def rewarded_samples() -> Iterator[Inputs]:
    yield {"logp": floats([[-1, -2]]), "reward": floats([[0, 1]]), "beta": 0.5}
    yield {"logp": floats([[-1, -2]]), "reward": floats([[500, 499]]), "beta": 0.5}
    yield {"logp": floats([[-1, -2]] * 2), "reward": floats([[500, 499], [0, 1]]), "beta": 0.5}
    for draw in draws(2, least=2):
        yield {"logp": draw.token_logp(), "reward": draw.normal(), "beta": draw.choice(0.3, 2.0)}


def with_weights(answer: Function, world: World, _: float) -> Route:
    def loss(sampled: Sampled) -> Tensor:
        return answer(sampled.logp.sum(-1), sampled.reward, sampled.beta)

    return OneUpdate(loss, group=512, from_reference=True)


def imitated(
    logp: Tensor,
    reward: Tensor,
    beta: float,
    *,
    exponent: Function = truediv,
    log_sum: Function = log_total,
    weight: Function = torch.exp,
    combined: Function = lambda x: x.sum(-1).mean(),
) -> Tensor:
    logs = exponent(reward, beta)
    return -combined(weight(logs - log_sum(logs)) * logp)


slip = slips_of(imitated)
weighted_imitation_loss = Exercise(
    "weighted_imitation_loss",
    solution=imitated,
    planted=partial(imitated, log_sum=partial(log_total, axis=0)),
    cases=rewarded_samples,
    gradient=["logp"],
    plug=Plug(with_weights),
    hints=[
        "With a single prompt, what are the weights?",
        "The weights stand for π*, which adds up to 1 over the responses to one prompt.",
    ],
    mistakes=[
        slip(
            "normalised-across-prompts",
            "The weights now add up to 1 over the whole batch, so the easy prompts get nearly "
            "all of them. Each prompt has its own Z.",
            log_sum=partial(log_total, axis=(0, 1)),
        ),
        slip(
            "not-normalised",
            "Without Z the weights are far larger on easy prompts, and can overflow.",
            log_sum=torch.zeros_like,
        ),
        slip(
            "not-normalised",
            "Each prompt's largest weight is 1. They should add up to 1.",
            log_sum=lambda x: x.amax(-1, True),
        ),
        *overflows(imitated),
        *beta_slips(slip),
        slip(
            "log-as-weight",
            "The weights are log-probabilities. Use `softmax`, and not `log_softmax`.",
            weight=same,
        ),
        slip(
            "averaged-twice",
            "The weights already add up to 1, and the result is divided by the group's size as "
            "well. Sum within a group.",
            combined=torch.mean,
        ),
        slip("sum-not-mean", "The prompts are summed. Take their mean.", combined=torch.sum),
        slip(
            "wrong-axis",
            "The total is divided by the group's size, where it should be divided by the number "
            "of prompts.",
            combined=lambda x: x.sum(0).mean(),
        ),
    ],
)

EXERCISES = [proposals_needed, acceptance_chance, weighted_imitation_loss, distill_loss]
