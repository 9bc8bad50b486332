"""Exercises for chapter 02."""

from collections.abc import Iterator
from functools import partial
from math import log

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Inputs, Mistake
from course_lib.grading.exercises.inputs import draws, floats
from course_lib.maths import kl, log_partition, optimal_logp


def odds(p: float) -> float:
    return p / (1 - p)


def goals() -> list[Inputs]:
    return [{"p": p, "goal": goal} for p, goal in [(0.2, 0.5), (0.02, 0.9), (0.7, 0.71)]]


beta_for = Exercise(
    "beta_for",
    solution=lambda p, goal: 1 / log(odds(goal) / odds(p)),
    cases=goals,
    hints=[
        "Work in odds: a chance p is odds of p / (1 − p).",
        "π* multiplies the odds of being right by exp(1/β). Write that as an equation.",
        "Take the log of both sides, and solve for β.",
    ],
    mistakes=[
        Mistake(
            "chance-not-odds",
            "It is the odds that grow by exp(1/β). The chance grows by less, because Z grows too.",
            lambda p, goal: 1 / log(goal / p),
        ),
        Mistake(
            "beta-inverted",
            "That is 1/β. A more ambitious goal needs a smaller β.",
            lambda p, goal: log(odds(goal) / odds(p)),
        ),
        Mistake(
            "odds-ratio-upside-down",
            "β comes out negative. The new odds go on top.",
            lambda p, goal: 1 / log(odds(p) / odds(goal)),
        ),
    ],
)

distance_left = Exercise(
    "distance_left",
    solution=lambda: 1.2 - (0.8 - 0.5 * 0.7) / 0.5,
    tolerance=0.01,
    hints=[
        "Work out J from its definition first.",
        "The identity is J = β log Z − β KL(π ‖ π*). Solve it for the KL.",
    ],
    mistakes=[
        Mistake(
            "gap-not-divided",
            "That is how much J is left to gain. The distance in nats is that gap over β.",
            lambda: 0.5 * 1.2 - (0.8 - 0.5 * 0.7),
        ),
        Mistake(
            "objective-not-divided",
            "J is in units of reward and log Z is in nats. Divide J by β before you subtract.",
            lambda: 1.2 - (0.8 - 0.5 * 0.7),
        ),
        Mistake(
            "penalty-left-out",
            "A KL cannot be negative. J is the reward less β times the KL to the reference.",
            lambda: 1.2 - 0.8 / 0.5,
        ),
    ],
)


def problems() -> Iterator[Inputs]:
    for p_ref, reward, beta in [
        ([[0.8, 0.2]], [[0, 1]], 0.5),
        ([[0.8, 0.2], [0.4, 0.6]], [[0, 1], [3, 2]], 0.5),
        ([[0.5, 0.3, 0.2]], [[0, 1, 1]], 0.001),
        ([[0.8, 0.2], [0.4, 0.6]], [[0, 1], [-1, -2]], 0.001),
        ([[0.8, 0.2, 0.0]], [[0, 1, 5]], 0.001),
    ]:
        yield {"ref_logp": floats(p_ref).log(), "reward": floats(reward), "beta": beta}
    for draw in draws(2):
        yield {"ref_logp": draw.logp(), "reward": draw.normal(), "beta": draw.choice(0.1, 1.0, 7.0)}


def weights(ref_logp: Tensor, reward: Tensor, beta: float) -> Tensor:
    return ref_logp.exp() * (reward / beta).exp()


def weights_by_sum(ref_logp: Tensor, reward: Tensor, beta: float) -> Tensor:
    return (ref_logp + reward / beta).exp()


OVERFLOW = "Right on paper, but exp(r/β) overflows at small β. Stay with logs from start to end."
MULTIPLIED = "The reward is divided by β, not multiplied."
NO_REFERENCE = "π_ref is missing: every response is weighed as if all were equally likely."

log_z = Exercise(
    "log_z",
    solution=log_partition,
    cases=problems,
    hints=[
        "The log of one response's weight is `ref_logp + reward / beta`.",
        "You need the log of a sum of exponentials, without computing the exponentials.",
        "PyTorch has it: `torch.logsumexp`. Give it the response axis.",
    ],
    mistakes=[
        Mistake("exp-overflow", OVERFLOW, lambda *a: weights(*a).sum(-1).log()),
        Mistake("exp-overflow", OVERFLOW, lambda *a: weights_by_sum(*a).sum(-1).log()),
        Mistake(
            "shifted-by-top-reward",
            "Taking the largest reward out is the right idea, but that reward may belong to a "
            "response that π_ref rules out, and then every weight rounds to 0. Take out the "
            "largest log-weight, `ref_logp + reward / beta`.",
            lambda q, r, b: weights(q, r - r.amax(-1, True), b).sum(-1).log() + r.amax(-1) / b,
        ),
        Mistake("beta-multiplies", MULTIPLIED, lambda q, r, b: (q + r * b).logsumexp(-1)),
        Mistake("reference-left-out", NO_REFERENCE, lambda q, r, b: (r / b).logsumexp(-1)),
        Mistake(
            "summed-over-prompts",
            "Each prompt has its own Z. Sum over its responses, the last axis.",
            lambda q, r, b: (q + r / b).logsumexp(0),
        ),
        Mistake(
            "sum-of-logs",
            "That is the sum of the weights' logs. log Z is the log of their sum.",
            lambda q, r, b: (q + r / b).sum(-1),
        ),
    ],
)


def normalised(weight: Tensor) -> Tensor:
    return (weight / weight.sum(-1, keepdim=True)).log()


target_logp = Exercise(
    "target_logp",
    solution=optimal_logp,
    cases=problems,
    hints=[
        "Take the log of the formula for π*. Products become sums.",
        "You have log Z from the last exercise, with shape (prompt). To subtract it from a "
        "(prompt, response) tensor it needs a second axis: `[:, None]`.",
    ],
    mistakes=[
        Mistake("exp-overflow", OVERFLOW, lambda *a: normalised(weights(*a))),
        Mistake("exp-overflow", OVERFLOW, lambda *a: normalised(weights_by_sum(*a))),
        Mistake("beta-multiplies", MULTIPLIED, lambda q, r, b: (q + r * b).log_softmax(-1)),
        Mistake("reference-left-out", NO_REFERENCE, lambda q, r, b: (r / b).log_softmax(-1)),
        Mistake(
            "log-of-softmax-underflow",
            "The softmax rounds a tiny probability to 0 before the log sees it. Stay with logs.",
            lambda q, r, b: (q + r / b).softmax(-1).log(),
        ),
        Mistake(
            "not-normalised",
            "These weights do not sum to 1. Subtract log Z.",
            lambda q, r, b: q + r / b,
        ),
        Mistake(
            "probability-not-log",
            "These are π*'s probabilities, and their logs are wanted.",
            lambda q, r, b: (q + r / b).softmax(-1),
        ),
        Mistake(
            "log-z-broadcast-across",
            "log Z has shape (prompt), so broadcasting lines it up with the response axis. Give "
            "it a second axis with `[:, None]`.",
            lambda q, r, b: q + r / b - (q + r / b).logsumexp(-1),
        ),
    ],
)


def pairs_of_distributions() -> Iterator[Inputs]:
    for p, q in [
        ([[0.8, 0.2]], [[0.3, 0.7]]),
        ([[1.0, 0.0]], [[0.5, 0.5]]),
        ([[0.8, 0.2, 0.0]], [[0.3, 0.7, 0.0]]),
        ([[0.5, 0.5]], [[1.0, 0.0]]),
    ]:
        yield {"logp": floats(p).log(), "logq": floats(q).log()}
    for draw in draws(2):
        yield {"logp": draw.logp(), "logq": draw.logp()}


def terms(logp: Tensor, logq: Tensor) -> Tensor:
    return logp.exp() * (logp - logq)


def padded_kl(logp: Tensor, logq: Tensor, tiny: float) -> Tensor:
    return terms((logp.exp() + tiny).log(), (logq.exp() + tiny).log()).sum(-1)


HIDDEN = "If p can give a response that q rules out, the KL really is infinite. Keep that case."

safe_kl = Exercise(
    "safe_kl",
    solution=kl,
    planted=lambda logp, logq: terms(logp, logq).sum(-1),
    cases=pairs_of_distributions,
    hints=[
        "Look at the term of a response with p = 0. What should it be, and what does it become?",
        "0 × ∞ is NaN, but a response that never occurs should add 0.",
        "Use `torch.where` to replace the terms in which p is 0, and those alone.",
    ],
    mistakes=[
        Mistake(
            "infinity-hidden",
            HIDDEN,
            lambda logp, logq: torch.where(terms(logp, logq).isfinite(), terms(logp, logq), 0).sum(
                -1
            ),
        ),
        Mistake(
            "infinity-hidden",
            f"`nan_to_num` also turns ∞ into a finite number. {HIDDEN}",
            lambda logp, logq: terms(logp, logq).nan_to_num().sum(-1),
        ),
        *(
            Mistake(
                "infinity-hidden",
                f"A small number added inside the logs makes ∞ finite. {HIDDEN}",
                partial(padded_kl, tiny=10.0**-digits),
            )
            for digits in (6, 8, 9, 10, 12)
        ),
        Mistake(
            "kl-reversed",
            "That is KL(q ‖ p). The average is taken over p.",
            lambda logp, logq: kl(logq, logp),
        ),
    ],
)

EXERCISES = [beta_for, distance_left, log_z, target_logp, safe_kl]
