"""Exercises for chapter 08."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from course_lib.core import Policy, Problem, Route, Update
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug
from course_lib.grading.exercises.inputs import Draw, draws, floats, floats32, real
from course_lib.grading.exercises.learned_reward import (
    KINK_AT_ZERO,
    LOG_OF_SIGMOID,
    kinked_logsigmoid,
)
from course_lib.grading.exercises.plugs import PAIRS, PAIRS_IN_A_STEP, as_preference_loss
from course_lib.routes import compare

dpo_chance = Exercise(
    "dpo_chance",
    solution=lambda: 4 / 13,
    tolerance=0.005,
    hints=[
        "The loss is least when σ(margin) is the share of the pairs that A won.",
        "The margin is β × the log of the factor by which π(A)/π(B) has grown.",
        "So multiply the reference's odds, 1 to 9, by that factor, and turn them into a chance.",
    ],
    mistakes=[
        Mistake(
            "win-rate-as-probability",
            "That is how often A wins. DPO matches it with σ(margin), and not with π(A).",
            lambda: 2 / 3,
        ),
        Mistake(
            "reference-left-out",
            "That would be right if the reference gave A and B the same chance.",
            lambda: 0.8,
        ),
        Mistake(
            "beta-left-out",
            "The odds grow by exp(margin / β), and β is not 1.",
            lambda: 2 / 11,
        ),
        Mistake(
            "beta-multiplies",
            "The margin is divided by β. A small β lets the policy move further.",
            lambda: 2**0.5 / (2**0.5 + 9),
        ),
        Mistake("odds-not-chance", "Those are the odds. Turn them into a chance.", lambda: 4 / 9),
    ],
)


def lead(per_side: Tensor) -> Tensor:
    return per_side[:, 0] - per_side[:, 1]


def drift_lead(logp: Tensor, ref_logp: Tensor, mask: Tensor) -> Tensor:
    return lead(real(logp - ref_logp, mask).sum(-1))


def stacked_pairs() -> Iterator[Inputs]:
    for make, logp, ref_logp, mask in [
        (floats, [[-1], [-2]], [[-2], [-1.5]], [[1], [1]]),
        (
            floats,
            [[-1, -1, -1], [-1, -5, -5]],
            [[-2, -2, -2], [-3, -1, -1]],
            [[1, 1, 1], [1, 0, 0]],
        ),
        (floats, [[-1], [-2]], [[-1], [-2]], [[1], [1]]),
        (floats32, [[-221], [-1]], [[-1], [-1]], [[1], [1]]),
    ]:
        yield {
            "logp": make([logp]),
            "ref_logp": make([ref_logp]),
            "mask": make([mask]),
            "beta": 0.5,
        }
    for seed, shape in enumerate([(1, 2, 2), (2, 2, 2), (3, 2, 5), (5, 2, 4)]):
        draw = Draw(shape, seed)
        logps = {"logp": draw.token_logp(), "ref_logp": draw.token_logp()}
        yield logps | {"mask": draw.mask(), "beta": draw.choice(0.1, 2.0)}


@dataclass
class StackedDPO(Route):
    loss: Function

    def prepare(self, problem: Problem) -> None:
        self.data = compare(problem.reference, problem.prompts, problem.reward, PAIRS)

    def step(self, policy: Policy, problem: Problem) -> Iterator[Update]:
        pairs = self.data.draw(PAIRS_IN_A_STEP // 2)
        sides = (pairs.chosen, pairs.rejected)
        width = max(side.mask.shape[-1] for side in sides)

        def stacked(of: Function) -> Tensor:
            rows = [of(side).flatten(0, 1) for side in sides]
            return torch.stack([pad(x, (0, width - x.shape[-1])) for x in rows], 1)

        parts = map(stacked, (policy.logp, problem.reference.logp, lambda side: side.mask))
        yield Update(self.loss(*parts, problem.beta).mean())


dpo_loss = Exercise(
    "dpo_loss",
    solution=lambda logp, ref_logp, mask, beta: (
        -logsigmoid(beta * drift_lead(logp, ref_logp, mask))
    ),
    cases=stacked_pairs,
    gradient=["logp"],
    plug=Plug(lambda answer, *_: StackedDPO(answer)),
    hints=[
        "First get one implied reward for each side: a tensor of shape (pair, 2).",
        "It is β × the sum, over the real tokens, of logp − ref_logp.",
        "The loss is −log σ(chosen − rejected). Use `logsigmoid`.",
    ],
    mistakes=[
        Mistake(
            "dpo-mean-logprobs",
            "The tokens are averaged, where the chain rule needs their sum. That divides β by "
            "each response's length.",
            lambda p, ref, m, beta: -logsigmoid(beta * lead(real(p - ref, m).sum(-1) / m.sum(-1))),
        ),
        Mistake(
            "reference-left-out",
            "Without the reference, the reward is β log π. Nothing then ties the policy to where "
            "it started, and a long response looks bad just for being long.",
            lambda p, ref, m, beta: -logsigmoid(beta * drift_lead(p, 0 * ref, m)),
        ),
        Mistake(
            "chosen-and-rejected-swapped",
            "This raises the rejected response. Side 0 is the chosen one.",
            lambda p, ref, m, beta: -logsigmoid(-beta * drift_lead(p, ref, m)),
        ),
        Mistake(
            "padding-counted",
            "The padding is in the sums.",
            lambda p, ref, m, beta: -logsigmoid(beta * drift_lead(p, ref, torch.ones_like(m))),
        ),
        Mistake(
            "one-mask-for-both",
            "Both sides use the chosen one's mask, but their lengths differ.",
            lambda p, ref, m, beta: -logsigmoid(beta * drift_lead(p, ref, m[:, :1])),
        ),
        Mistake(
            "beta-divides",
            "π* has r/β, so reading the reward back from a policy multiplies by β.",
            lambda p, ref, m, beta: -logsigmoid(drift_lead(p, ref, m) / beta),
        ),
        Mistake(
            "beta-outside-sigmoid",
            "Outside the sigmoid, β only scales the gradient, and the run ends at the π* of β = 1.",
            lambda p, ref, m, beta: -beta * logsigmoid(drift_lead(p, ref, m)),
        ),
        Mistake(
            "beta-left-out",
            "β is not used, so the run would end at the π* of β = 1.",
            lambda p, ref, m, beta: -logsigmoid(drift_lead(p, ref, m)),
        ),
        Mistake(
            "log-of-sigmoid-overflow",
            LOG_OF_SIGMOID,
            lambda p, ref, m, beta: -(beta * drift_lead(p, ref, m)).sigmoid().log(),
            numerical=True,
        ),
        Mistake(
            "kink-at-zero",
            KINK_AT_ZERO,
            lambda p, ref, m, beta: -kinked_logsigmoid(beta * drift_lead(p, ref, m)),
            numerical=True,
        ),
    ],
)


def smoothed(margin: Tensor, flip: float, log_of_losing: Tensor) -> Tensor:
    return -(1 - flip) * logsigmoid(margin) - flip * log_of_losing


def margins() -> Iterator[Inputs]:
    for margin, flip in [(1, 0.1), (0, 0.1), (-2, 0.25), (1, 0.0)]:
        yield {"margin": floats([margin]), "flip": flip}
    for margin in (110, -110):
        yield {"margin": floats32([margin]), "flip": 0.1}
    for draw in draws(2, least=3):
        yield {"margin": 2 * draw.normal().flatten(), "flip": draw.choice(0.05, 0.3)}


smoothed_dpo_loss = Exercise(
    "smoothed_dpo_loss",
    solution=lambda margin, flip: smoothed(margin, flip, logsigmoid(-margin)),
    planted=lambda margin, flip: smoothed(margin, flip, 1 - logsigmoid(margin)),
    cases=margins,
    gradient=["margin"],
    plug=as_preference_loss(lambda f, chosen, rejected: f((chosen - rejected).flatten(), 0.02)),
    hints=[
        "`log_win` is a log. Is one minus it the log of anything?",
        "You need log(1 − σ(m)), which is not 1 − log σ(m).",
        "1 − σ(m) = σ(−m), and there is a function that takes its log safely.",
    ],
    mistakes=[
        Mistake(
            "sign-outside-log",
            "−log σ(m) is not log σ(−m). The minus belongs on the margin.",
            lambda margin, flip: smoothed(margin, flip, -logsigmoid(margin)),
        ),
        Mistake(
            "weights-swapped",
            "The label is now trusted with the weight `flip`, and doubted with 1 − flip.",
            lambda margin, flip: smoothed(margin, 1 - flip, logsigmoid(-margin)),
        ),
        Mistake(
            "smoothing-left-out",
            "That is the plain loss, which an unbeaten response drives to an infinite margin.",
            lambda margin, flip: -logsigmoid(margin),
        ),
        Mistake(
            "log-of-sigmoid-overflow",
            LOG_OF_SIGMOID,
            lambda m, flip: -(1 - flip) * m.sigmoid().log() - flip * (1 - m.sigmoid()).log(),
            numerical=True,
        ),
        Mistake(
            "kink-at-zero",
            KINK_AT_ZERO,
            lambda margin, flip: flip * margin - kinked_logsigmoid(margin),
            numerical=True,
        ),
    ],
)

EXERCISES = [dpo_loss, dpo_chance, smoothed_dpo_loss]
