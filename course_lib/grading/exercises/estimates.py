"""Exercises for chapter 12: the distance to π* from samples."""

from collections.abc import Iterator
from math import exp, log

from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake
from course_lib.grading.exercises.inputs import Draw, draws, floats

WEIGHT = exp(4)

effective_samples = Exercise(
    "effective_samples",
    solution=lambda: (2 * WEIGHT + 126) ** 2 / (2 * WEIGHT**2 + 126),
    tolerance=0.003,
    hints=[
        "Each sample has the weight exp(r/β). There are only two different weights.",
        "You need the sum of the 128 weights, and the sum of their squares.",
    ],
    mistakes=[
        Mistake(
            "wrong-answers-weigh-nothing",
            "A wrong answer has the weight exp(0) = 1, and there are 126 of them.",
            lambda: 2,
        ),
        Mistake(
            "beta-left-out",
            "The weight is exp(r/β), and β is not 1.",
            lambda: (2 * exp(1) + 126) ** 2 / (2 * exp(2) + 126),
        ),
        Mistake(
            "sum-not-squared",
            "The sum of the weights is squared too.",
            lambda: (2 * WEIGHT + 126) / (2 * WEIGHT**2 + 126),
        ),
        Mistake(
            "beta-multiplies",
            "The reward is divided by β, not multiplied.",
            lambda: (2 * exp(0.25) + 126) ** 2 / (2 * exp(0.5) + 126),
        ),
        Mistake(
            "share-not-count",
            "That is the share of the 128 that is effective. How many is it?",
            lambda: (2 * WEIGHT + 126) ** 2 / (2 * WEIGHT**2 + 126) / 128,
        ),
    ],
)


def log_mean_exp(values: Tensor) -> Tensor:
    return values.logsumexp(-1) - log(values.shape[-1])


def estimating(log_z: Function = log_mean_exp, drift_weight: float = 1.0) -> Function:
    return lambda ref_rewards, rewards, drift, beta: (
        log_z(ref_rewards / beta) - (rewards / beta - drift_weight * drift).mean(-1)
    )


def two_sets_of_samples() -> Iterator[Inputs]:
    for drawn, reward in [([0, 1], 1), ([499, 500], 499)]:
        samples = {"ref_rewards": floats([drawn]), "rewards": floats([[reward]])}
        yield samples | {"drift": floats([[0.8]]), "beta": 0.5}
    for draw in draws(2, least=2):
        prompts, count = draw.shape
        ref_rewards = Draw((prompts, count + 2), count).normal()
        samples = {"ref_rewards": ref_rewards, "rewards": draw.normal(), "drift": draw.normal()}
        yield samples | {"beta": draw.choice(0.2, 2.0)}


estimated_distance = Exercise(
    "estimated_distance",
    solution=estimating(),
    cases=two_sets_of_samples,
    hints=[
        "Estimate log Z from the reference's samples alone, and J from the policy's alone.",
        "The log of a mean of exponentials is `logsumexp` less the log of their number.",
        "J is the mean of reward − β × drift, and the distance is log Z − J/β.",
    ],
    mistakes=[
        Mistake(
            "sum-not-mean",
            "Z is the mean of the weights. With their sum, more samples would mean more distance.",
            estimating(lambda values: values.logsumexp(-1)),
        ),
        Mistake(
            "mean-of-logs",
            "That is the mean of the weights' logs, which is always too low. log Z is the log of "
            "their mean.",
            estimating(lambda values: values.mean(-1)),
        ),
        Mistake(
            "z-from-the-policy",
            "Z is an average under the reference, so it needs the reference's samples.",
            lambda ref_rewards, rewards, drift, beta: estimating()(rewards, rewards, drift, beta),
        ),
        Mistake(
            "penalty-left-out",
            "J is the reward less β times the drift.",
            estimating(drift_weight=0),
        ),
        Mistake("kl-sign", "In J the drift is subtracted.", estimating(drift_weight=-1)),
        Mistake(
            "objective-not-divided",
            "J is in units of reward and log Z is in nats. Divide J by β before you subtract.",
            lambda ref, r, drift, beta: log_mean_exp(ref / beta) - (r - beta * drift).mean(-1),
        ),
        Mistake(
            "exp-overflow",
            "Right on paper, but exp(r/β) overflows. Stay with logs: use `logsumexp`.",
            estimating(lambda values: values.exp().mean(-1).log()),
            numerical=True,
        ),
        Mistake(
            "estimate-clamped",
            "A KL cannot be negative, but its estimate can. Cutting it off at 0 adds a bias, and "
            "hides the sign that log Z is too low.",
            lambda *samples: estimating()(*samples).clamp_min(0),
        ),
        Mistake(
            "gap-not-divided",
            "That is how much J is left to gain. The distance in nats is that gap over β.",
            lambda ref, r, drift, beta: beta * estimating()(ref, r, drift, beta),
        ),
        Mistake(
            "wrong-sample-count",
            "log Z averages over the reference's m samples, and not the policy's n.",
            lambda ref, r, drift, beta: (
                estimating()(ref, r, drift, beta) + log(ref.shape[-1] / r.shape[-1])
            ),
        ),
    ],
)
