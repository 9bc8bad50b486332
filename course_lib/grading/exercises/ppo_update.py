"""Exercises for chapter 06: the policy's loss, the critic's, and adapting β."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from course_lib.core import Route, World
from course_lib.exact import Target
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug
from course_lib.grading.exercises.inputs import draws, floats
from course_lib.grading.exercises.ppo_credit import PPO_RATE
from course_lib.grading.trial import group_in
from course_lib.maths import mean_over_tokens
from course_lib.routes import PPO

clip_slope = Exercise(
    "clip_slope",
    solution=lambda: 3.0,
    tolerance=0.005,
    hints=[
        "Work out ρA and clip(ρ)A. Which is smaller?",
        "If the unclipped one is chosen, the loss is −ρA. How does ρ change with log π?",
    ],
    mistakes=[
        Mistake(
            "clipped-on-both-sides",
            "The ratio is out of range, but on the side that makes things worse. The minimum "
            "keeps the unclipped term there, so that the mistake can be undone.",
            lambda: 0,
        ),
        Mistake(
            "slope-in-the-ratio",
            "That is the slope with respect to ρ. Since ρ = exp(log π − log π_old), the chain "
            "rule brings one more factor.",
            lambda: 2.0,
        ),
        Mistake(
            "clipped-term-chosen",
            "That uses the clipped ratio. With a negative advantage, which term is smaller?",
            lambda: 2.4,
        ),
        Mistake(
            "objective-not-loss",
            "That is the slope of the objective. The loss is its negative.",
            lambda: -3.0,
        ),
        Mistake(
            "objective-not-loss",
            "That is the objective's slope in ρ. The question is about the loss, and log π.",
            lambda: -2.0,
        ),
    ],
)


def pessimistic(ratio: Tensor, advantage: Tensor, clipped: Tensor) -> Tensor:
    return -torch.minimum(ratio * advantage, clipped * advantage)


def ratio_of(logp: Tensor, old_logp: Tensor) -> Tensor:
    return (logp - old_logp).exp()


def clipping(combine: Function = pessimistic, ratio: Function = ratio_of) -> Function:
    def loss(logp: Tensor, old_logp: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
        rho = ratio(logp, old_logp)
        return combine(rho, advantage, rho.clamp(1 - low, 1 + high))

    return loss


def reused_tokens() -> Iterator[Inputs]:
    for advantage in (1, -1):
        for ratio in (1, 1.5, 0.5, 1.25, 0.75):
            yield {
                "logp": floats([0.2 * ratio]).log(),
                "old_logp": floats([0.2]).log(),
                "advantage": floats([advantage]),
                "low": 0.2,
                "high": 0.28,
            }
    for draw in draws(3, least=2):
        old_logp = draw.token_logp() - 1
        yield {
            "logp": old_logp + draw.normal() / 4,
            "old_logp": old_logp,
            "advantage": draw.normal(),
            "low": draw.choice(0.1, 0.3),
            "high": draw.choice(0.15, 0.4),
        }


def with_policy_loss(answer: Function, world: World, _: float) -> Route:
    def policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
        return answer(ratio.log() - 1, torch.full_like(ratio, -1), advantage, clip, 0.28)

    return PPO(group_in(world), epochs=2, policy_loss=policy_loss)


ppo_loss = Exercise(
    "ppo_loss",
    solution=clipping(),
    cases=reused_tokens,
    gradient=["logp"],
    plug=Plug(with_policy_loss, PPO_RATE),
    hints=[
        "First get the ratio π/π_old from the two logs.",
        "The ratio's range is from 1 − low to 1 + high.",
        "Multiply both ratios by the advantage, then take the smaller, then change the sign.",
    ],
    mistakes=[
        Mistake(
            "min-before-advantage",
            "The minimum is taken over the two ratios, before the advantage. When that is "
            "negative, the smaller ratio gives the larger objective, so the wrong side is flat.",
            clipping(lambda ratio, a, clipped: -torch.minimum(ratio, clipped) * a),
        ),
        Mistake(
            "clipped-on-both-sides",
            "With the clipped term alone, a token that has moved the wrong way gets no gradient "
            "either, and can never be brought back. That is what the minimum is for.",
            clipping(lambda ratio, a, clipped: -clipped * a),
        ),
        Mistake(
            "clip-left-out",
            "Nothing is clipped, so the incentive to push the ratio never ends.",
            clipping(lambda ratio, a, clipped: -ratio * a),
        ),
        Mistake(
            "optimistic-branch",
            "This takes the better of the two objectives. The minimum of the objectives is the "
            "maximum of the losses.",
            clipping(lambda ratio, a, clipped: -torch.maximum(ratio * a, clipped * a)),
        ),
        Mistake(
            "ratio-upside-down",
            "The ratio is π/π_old, with the policy being trained on top.",
            clipping(ratio=lambda logp, old_logp: ratio_of(old_logp, logp)),
        ),
        Mistake(
            "log-ratio-as-ratio",
            "The difference of the logs is log ρ. It still needs an exp.",
            clipping(ratio=torch.sub),
        ),
        Mistake(
            "ratio-of-logs",
            "That divides the logs. A ratio of probabilities is the exp of their difference.",
            clipping(ratio=torch.div),
        ),
        Mistake(
            "clip-range-wrong",
            "`low` is used on both sides. The upper limit is 1 + high.",
            lambda p, old, a, low, high: clipping()(p, old, a, low, low),
        ),
        Mistake(
            "clip-range-wrong",
            "`low` and `high` are distances from 1, and not the limits themselves.",
            lambda p, old, a, low, high: clipping()(p, old, a, 1 - low, high - 1),
        ),
    ],
)


def misfit(values: Tensor, goal: Tensor, mask: Tensor) -> Tensor:
    return mean_over_tokens((values - goal).square() / 2, mask)


def valued_tokens() -> Iterator[Inputs]:
    yield {"values": floats([[[0.2]]]), "advantage": floats([[[0.5]]]), "mask": floats([[[1]]])}
    for draw in draws(3, least=2):
        yield {"values": draw.normal(), "advantage": draw.normal(), "mask": draw.mask()}


def with_value_loss(answer: Function, world: World, _: float) -> Route:
    def value_loss(values: Tensor, returns: Tensor) -> Tensor:
        return answer(values, returns - values.detach(), torch.ones_like(values))

    return PPO(group_in(world), epochs=2, lam=0.3, value_loss=value_loss)


critic_loss = Exercise(
    "critic_loss",
    solution=lambda values, a, mask: misfit(values, a + values.detach(), mask),
    planted=lambda values, a, mask: misfit(values, a + values, mask),
    cases=valued_tokens,
    gradient=["values"],
    plug=Plug(with_value_loss, PPO_RATE),
    hints=[
        "Substitute `returns` into the error, and simplify.",
        "The goal moves whenever the values do, so no change in them can reduce the loss.",
        "A regression's goal must be a constant.",
    ],
    mistakes=[
        Mistake(
            "wrong-factor-detached",
            "Now the goal is pulled towards the prediction, so the values move the wrong way. "
            "Detach the goal, and not the prediction.",
            lambda values, a, mask: misfit(values.detach(), a + values, mask),
        ),
        Mistake(
            "fitted-to-advantage",
            "The critic is now fitted to the advantage, which averages 0. It must predict the "
            "return, advantage + value.",
            misfit,
        ),
        Mistake(
            "padding-counted",
            "The mean now includes the padding.",
            lambda values, a, mask: misfit(values, a + values.detach(), torch.ones_like(mask)),
        ),
    ],
)


def adapted(
    beta: float,
    logp: Tensor,
    old_logp: Tensor,
    ref_logp: Tensor,
    target_kl: float,
    horizon: float,
    kl: Function = lambda new, old, ref: (old - ref).mean(),
    error: Function = lambda excess: excess.clamp(-0.2, 0.2),
) -> Tensor:
    return beta * (1 + error(kl(logp, old_logp, ref_logp) / target_kl - 1) * len(logp) / horizon)


def batches_to_adapt_to() -> Iterator[Inputs]:
    def case(logp: Tensor, old_logp: Tensor, ref_logp: Tensor, target_kl: float) -> Inputs:
        logps = {"logp": logp, "old_logp": old_logp, "ref_logp": ref_logp}
        return {"beta": 0.5} | logps | {"target_kl": target_kl, "horizon": 3 * len(logp) + 1}

    for target_kl in (0.5, 0.9, 1.1, 5.0):
        yield case(floats([-0.95]), floats([-1]), floats([-2]), target_kl)
    yield case(floats([-2.1]), floats([-2]), floats([-1]), 0.5)  # one sample's k1 may be negative
    for draw in draws(2, least=2):
        old_logp, drift = draw.token_logp().flatten(), draw.normal().flatten()
        drift = drift - drift.mean() + 2
        step = draw.normal().flatten() / 10
        yield case(old_logp + step, old_logp, old_logp - drift, draw.choice(1.8, 2.2))


def with_controller(answer: Function, world: World, beta: float) -> Route:
    """It is asked for the KL of π*, so it should find π*'s β."""

    def adapt_beta(now: float, kl: float, target_kl: float) -> float:
        logp = floats([-1.0] * 10)
        return float(answer(now, logp, logp, logp - kl, target_kl, 100))

    goal = Target(world, beta).kl_to_reference.mean().item()
    return PPO(4 * group_in(world), epochs=1, target_kl=goal, adapt_beta=adapt_beta)


next_beta = Exercise(
    "next_beta",
    solution=adapted,
    cases=batches_to_adapt_to,
    plug=Plug(with_controller, start_beta=4),
    hints=[
        "PPO has two limits. Which of them does β set?",
        "k1 estimates KL(p ‖ q) only on samples from p. Which policy drew this batch?",
        "So the KL is the mean of `old_logp - ref_logp`, and `logp` is not needed.",
    ],
    mistakes=[
        *(
            Mistake(
                "controller-fed-wrong-kl",
                "That is the KL from one update to the next, which is the clip's business. It "
                "stays tiny however far the policy has drifted, so β would fall for ever.",
                partial(adapted, kl=kl),
            )
            for kl in (
                lambda new, old, _: (old - new).mean(),
                lambda new, old, _: (new - old).mean(),
            )
        ),
        Mistake(
            "samples-from-another-policy",
            "`logp - ref_logp` estimates the updated policy's KL only on that policy's samples. "
            "These were drawn by the old one.",
            partial(adapted, kl=lambda new, old, ref: (new - ref).mean()),
        ),
        Mistake(
            "log-ratio-upside-down",
            "The KL comes out negative. The policy that drew the samples goes first.",
            partial(adapted, kl=lambda new, old, ref: (ref - old).mean()),
        ),
        Mistake(
            "responses-summed",
            "The KL is summed over the batch, so it grows with the batch's size. Take the mean.",
            partial(adapted, kl=lambda new, old, ref: (old - ref).sum()),
        ),
        Mistake(
            "controller-reversed",
            "β falls when the KL is too high, which loosens the leash just when it should tighten.",
            partial(adapted, error=lambda excess: -excess.clamp(-0.2, 0.2)),
        ),
        Mistake(
            "error-not-clipped",
            "The error is not limited to ±0.2, so one noisy batch could throw β a long way.",
            partial(adapted, error=lambda excess: excess),
        ),
        Mistake(
            "batch-size-left-out",
            "The step should be in proportion to n, the number of responses.",
            lambda beta, p, old, ref, goal, horizon: adapted(
                beta, p, old, ref, goal, horizon * len(p)
            ),
        ),
    ],
)

EXERCISES = [clip_slope, ppo_loss, critic_loss, next_beta]
