"""Exercises for chapter 02."""

from collections.abc import Iterator
from functools import partial
from math import exp, inf, log, log2, log10
from operator import add, mul, sub, truediv
from typing import Any

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Symptom, slips_of
from course_lib.grading.exercises.inputs import draws, floats
from course_lib.grading.exercises.slips import beta_slips, log_total, overflows, same, total
from course_lib.grading.symptoms import OVERFLOW, UNDERFLOW, always, blows_up, is_a_number
from course_lib.maths import kl, log_partition, optimal_logp


def odds(p: float) -> float:
    return p / (1 - p)


def goals() -> list[Inputs]:
    return [
        {"p": p, "goal": goal} for p, goal in [(0.2, 0.5), (0.02, 0.9), (0.7, 0.71), (0.4, 0.8)]
    ]


def needed_beta(
    p: float,
    goal: float,
    *,
    start: Function = odds,
    end: Function = odds,
    growth: Function = truediv,
    logarithm: Function = log,
    solved: Function = lambda x: 1 / x,
) -> float:
    return solved(logarithm(growth(end(goal), start(p))))


slip = slips_of(needed_beta)
beta_for = Exercise(
    "beta_for",
    solution=needed_beta,
    cases=goals,
    hints=[
        "Work in odds: a chance p is odds of p / (1 − p).",
        "π* multiplies the odds of being right by exp(1/β). Write that as an equation.",
        "Take the log of both sides, and solve for β.",
    ],
    mistakes=[
        slip(
            "chance-not-odds",
            "It is the odds that grow by exp(1/β). The chance grows by less, because Z grows too.",
            start=same,
            end=same,
        ),
        slip("chance-not-odds", "`goal` is turned into odds, but `p` is not.", start=same),
        slip("chance-not-odds", "`p` is turned into odds, but `goal` is not.", end=same),
        slip("beta-inverted", "That is 1/β. A more ambitious goal needs a smaller β.", solved=same),
        slip(
            "odds-ratio-upside-down",
            "β comes out negative. The new odds go on top.",
            growth=lambda end, start: start / end,
        ),
        slip(
            "reference-left-out",
            "The answer does not depend on p. The odds start at p / (1 − p), and not at 1.",
            start=lambda p: 1,
        ),
        slip(
            "odds-multiplied",
            "The two odds are multiplied. The growth is the new odds over the old.",
            growth=mul,
        ),
        slip(
            "log-left-out",
            "The odds grow by exp(1/β), so solving for β takes a log.",
            logarithm=same,
        ),
        *(
            slip(
                "log-base",
                f"That uses the log to base {base}. Use the natural log.",
                logarithm=logarithm,
            )
            for base, logarithm in [(2, log2), (10, log10)]
        ),
        slip(
            "ratio-of-logs",
            "The logs of the odds are divided. The log of a ratio is their difference.",
            growth=lambda end, start: exp(log(end) / log(start)),
        ),
        slip(
            "odds-subtracted",
            "The old odds are subtracted from the new. The growth is their ratio.",
            growth=sub,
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
        ([[0.4, 0.6]], [[-1, -2]], 0.001),
        ([[0.8, 0.2], [0.4, 0.6]], [[0, 1], [-1, -2]], 0.001),
        ([[0.8, 0.2, 0.0]], [[0, 1, 5]], 0.5),
        ([[0.8, 0.2, 0.0]], [[0, 1, 5]], 0.001),
    ]:
        yield {"ref_logp": floats(p_ref).log(), "reward": floats(reward), "beta": beta}
    for draw in draws(2):
        yield {"ref_logp": draw.logp(), "reward": draw.normal(), "beta": draw.choice(0.1, 1.0, 7.0)}


def weights(ref_logp: Tensor, reward: Tensor, beta: float) -> Tensor:
    return ref_logp.exp() * (reward / beta).exp()


def log_weights(
    ref_logp: Tensor,
    reward: Tensor,
    beta: float,
    *,
    exponent: Function = truediv,
    prior: Function = lambda ref_logp, beta: ref_logp,
    joined: Function = add,
) -> Tensor:
    return joined(prior(ref_logp, beta), exponent(reward, beta))


def weight_slips(slip: Function) -> list[Mistake]:
    return [
        *beta_slips(slip),
        slip(
            "reference-left-out",
            "π_ref is missing: every response is weighed as if all were equally likely.",
            prior=lambda ref_logp, beta: 0,
        ),
        slip(
            "beta-divides-reference",
            "log π_ref is divided by β too. Only the reward should be.",
            prior=truediv,
        ),
        slip(
            "probability-not-log",
            "π_ref's probabilities are added to r/β, where their logs should be.",
            prior=lambda ref_logp, beta: ref_logp.exp(),
        ),
        slip(
            "logs-multiplied",
            "log π_ref is multiplied by r/β. The log of a product is a sum.",
            joined=mul,
        ),
    ]


def log_normaliser(
    *problem: Any, log_sum: Function = log_total, result: Function = same, **steps: Any
) -> Tensor:
    return result(log_sum(log_weights(*problem, **steps))[:, 0])


slip = slips_of(log_normaliser)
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
        *overflows(log_normaliser),
        Mistake(
            "shifted-by-top-reward",
            "It fails only where the largest reward belongs to a response that π_ref rules out. "
            "If that reward is taken out before the exp, every weight rounds to 0. Take out the "
            "largest log-weight, `ref_logp + reward / beta`.",
            lambda q, r, b: weights(q, r - r.amax(-1, True), b).sum(-1).log() + r.amax(-1) / b,
        ),
        *weight_slips(slip),
        slip(
            "summed-over-prompts",
            "Each prompt has its own Z. Sum over its responses, the last axis.",
            log_sum=lambda x: log_total(x.T),
        ),
        slip(
            "summed-over-prompts",
            "One sum runs over the whole batch. Each prompt has its own Z.",
            log_sum=lambda x: log_total(x, (0, 1)),
        ),
        slip(
            "sum-of-logs",
            "That is the sum of the weights' logs. log Z is the log of their sum.",
            log_sum=total,
        ),
        slip(
            "mean-not-sum",
            "That is the log of the weights' mean. π_ref is already in each weight, so Z is their "
            "sum.",
            log_sum=lambda x: log_total(x) - log(x.shape[-1]),
        ),
        slip(
            "maximum-not-added-back",
            "The largest log-weight is taken out before the exp, and is not added back.",
            log_sum=lambda x: log_total(x) - x.amax(-1, True),
        ),
        slip(
            "maximum-not-sum",
            "That is the largest log-weight alone. Z sums over all the responses.",
            log_sum=lambda x: x.amax(-1, True),
        ),
        slip(
            "maximum-broadcast-across",
            "The maximum has shape (prompt), so it is subtracted along the response axis. Keep "
            "its axis.",
            log_sum=lambda x: total((x - x.amax(-1)).exp()).log() + x.amax(-1, True),
        ),
        slip("log-left-out", "That is Z, and its log is wanted.", result=torch.exp),
    ],
)


def log_target(
    *problem: Any, log_sum: Function = log_total, result: Function = same, **steps: Any
) -> Tensor:
    logs = log_weights(*problem, **steps)
    return result(logs - log_sum(logs))


slip = slips_of(log_target)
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
        *overflows(log_target, symptom=OVERFLOW),
        *weight_slips(slip),
        Mistake(
            "log-of-softmax-underflow",
            "A tiny probability rounds to 0 before the log sees it. Stay with logs.",
            lambda q, r, b: (q + r / b).softmax(-1).log(),
            UNDERFLOW,
        ),
        slip(
            "not-normalised",
            "These weights do not sum to 1. Subtract log Z.",
            log_sum=torch.zeros_like,
        ),
        slip(
            "probability-not-log",
            "These are π*'s probabilities, and their logs are wanted.",
            result=torch.exp,
        ),
        slip(
            "log-z-broadcast-across",
            "log Z has shape (prompt), so broadcasting lines it up with the response axis. Give "
            "it a second axis with `[:, None]`.",
            log_sum=lambda x: x.logsumexp(-1),
        ),
        slip(
            "normalised-across-prompts",
            "Z is summed across the prompts. It should be summed over each prompt's responses.",
            log_sum=partial(log_total, axis=0),
        ),
        slip(
            "normalised-across-prompts",
            "One Z serves the whole batch. Each prompt has its own.",
            log_sum=partial(log_total, axis=(0, 1)),
        ),
        slip(
            "log-z-added",
            "log Z is added. Dividing by Z subtracts its log.",
            log_sum=lambda x: -log_total(x),
        ),
        slip(
            "z-not-log-z",
            "Z is subtracted, where its log should be.",
            log_sum=lambda x: log_total(x).exp(),
        ),
        slip(
            "maximum-as-normaliser",
            "Only the largest log-weight is subtracted, so the probabilities add up to more than "
            "1.",
            log_sum=lambda x: x.amax(-1, True),
        ),
        Mistake(
            "divided-by-log-z",
            "The log-weights are divided by log Z. Dividing by Z subtracts its log.",
            lambda *problem: log_weights(*problem) / log_total(log_weights(*problem)),
        ),
        Mistake(
            "z-without-reference",
            "Z sums exp(r/β) alone. Each term must also be weighted by π_ref.",
            lambda q, r, b: q + (r / b).log_softmax(-1),
        ),
    ],
)


def pairs_of_distributions() -> Iterator[Inputs]:
    for p, q in [
        ([[0.8, 0.2]], [[0.3, 0.7]]),
        ([[1.0, 0.0]], [[0.5, 0.5]]),
        ([[0.8, 0.2, 0.0]], [[0.3, 0.7, 0.0]]),
        ([[0.5, 0.5]], [[1.0, 0.0]]),
        ([[1.0, 1e-15]], [[1.0, 0.0]]),
    ]:
        yield {"logp": floats(p).log(), "logq": floats(q).log()}
    for draw in draws(2):
        yield {"logp": draw.logp(), "logq": draw.logp()}


def terms(logp: Tensor, logq: Tensor) -> Tensor:
    return logp.exp() * (logp - logq)


def divergence(
    logp: Tensor, logq: Tensor, *, term: Function = terms, summed: Function = lambda x: x.sum(-1)
) -> Tensor:
    return summed(term(logp, logq).where(logp > -inf, 0))


slip = slips_of(divergence)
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
            "If p can give a response that q rules out, the KL really is infinite, and this is "
            "finite. Replace only the terms in which p is 0.",
            lambda logp, logq: divergence(logp, logq.clamp_min(-30)),
            Symptom(lambda case: bool(kl(**case).isinf().any()), always(is_a_number)),
        ),
        Mistake(
            "zero-times-infinity",
            "A response that p rules out can still spoil the sum. Its term should be 0, whatever "
            "q gives it.",
            lambda logp, logq: terms(logp, logq).where(logp.maximum(logq) > -inf, 0).sum(-1),
            Symptom(lambda case: bool(case["logp"].isinf().any()), always(blows_up)),
        ),
        Mistake(
            "kl-reversed",
            "That is KL(q ‖ p). The average is taken over p.",
            lambda logp, logq: kl(logq, logp),
        ),
        slip(
            "kl-reversed",
            "The log-ratio is averaged over q. The average is taken over p.",
            term=lambda logp, logq: logq.exp() * (logp - logq),
        ),
        slip("weights-left-out", "The log-ratios are added up without the weights p.", term=sub),
        slip(
            "log-as-weight",
            "The log-ratios are weighted by log p. They should be weighted by p.",
            term=lambda logp, logq: logp * (logp - logq),
        ),
        slip(
            "cross-entropy",
            "That is the cross-entropy. The KL also has the term p log p.",
            term=lambda logp, logq: -logp.exp() * logq,
        ),
        slip(
            "mean-not-sum",
            "That is the mean of the terms. The weights p already make their sum an average.",
            summed=lambda x: x.mean(-1),
        ),
        slip(
            "wrong-axis",
            "The sum runs across the prompts. It should run over the responses.",
            summed=lambda x: x.sum(0),
        ),
        slip(
            "terms-clamped",
            "The negative terms are dropped. Only their sum is sure to be at least 0.",
            term=lambda logp, logq: terms(logp, logq).clamp_min(0),
        ),
    ],
)

EXERCISES = [beta_for, distance_left, log_z, target_logp, safe_kl]
