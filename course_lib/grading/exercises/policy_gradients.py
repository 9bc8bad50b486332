"""Exercises for chapter 04."""

from collections.abc import Iterator
from math import nan

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake
from course_lib.grading.exercises.inputs import draws, floats, real
from course_lib.grading.exercises.plugs import Sampled, as_loss

best_baseline = Exercise(
    "best_baseline",
    solution=lambda: 0.2,
    tolerance=0.005,
    hints=[
        "With one logit z, the score is 1 − π(A) if A is sampled, and −π(A) if B is.",
        "Write down the estimate (r − b) × score for each of the two samples.",
        "There is no variance if both samples give the same estimate. Solve that for b.",
    ],
    mistakes=[
        Mistake(
            "mean-reward-as-best",
            "That is the mean reward. It is the usual baseline, but not the best: the rare "
            "response has the larger score, so its advantage matters more.",
            lambda: 0.8,
        ),
        Mistake(
            "midpoint-as-best",
            "That makes the two advantages equal in size. The two scores are not.",
            lambda: 0.5,
        ),
        Mistake(
            "gradient-not-baseline",
            "That is the gradient itself. The question is which b makes every sample give it.",
            lambda: 0.16,
        ),
    ],
)


def total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def against_others(reward: Tensor, scored: Tensor) -> Tensor:
    """Still to be set to 0 where there is nothing to compare."""
    earned = real(reward, scored)
    return earned - (total(earned) - earned) / (total(scored) - 1)


def comparable(scored: Tensor) -> Tensor:
    return scored * (total(scored) > 1)


def among_scored(reward: Tensor, scored: Tensor) -> Tensor:
    return real(against_others(reward, scored), comparable(scored))


def partly_scored() -> Iterator[Inputs]:
    for reward, scored in [
        ([[1, 0]], [[1, 1]]),
        ([[1, 5, 0]], [[1, 0, 1]]),
        ([[1, 0, 0]], [[1, 1, 1]]),
        ([[1, nan, 0]], [[1, 0, 1]]),
        ([[2, 0, 5]], [[1, 0, 0]]),
        ([[2, 0, 5]], [[0, 0, 0]]),
        ([[1, 0, 4], [3, 1, 1]], [[1, 1, 0], [1, 1, 1]]),
    ]:
        yield {"reward": floats(reward), "scored": floats(scored)}
    for draw in draws(2, least=2):
        yield {"reward": draw.normal(), "scored": (draw.integers(0, 4) > 0).double()}


def with_failures(answer: Function, sampled: Sampled) -> Tensor:
    scored = (torch.rand_like(sampled.reward) > 0.25).double()
    advantage = answer(torch.where(scored > 0, sampled.shaped, nan), scored)
    return -(advantage * sampled.logp.sum(-1)).mean()


partial_leave_one_out = Exercise(
    "partial_leave_one_out",
    solution=among_scored,
    cases=partly_scored,
    plug=as_loss(with_failures),
    hints=[
        "First replace the unscored rewards by 0, with `torch.where`. NaN times 0 is still NaN.",
        "The others' mean is (the row's total − your own reward) over (the row's count − 1). "
        "`keepdim=True` keeps both lined up with the rows.",
        "Last, choose 0 wherever the response is unscored, or its row's count is below 2.",
    ],
    mistakes=[
        Mistake(
            "own-reward-in-baseline",
            "A response's own reward is part of its baseline, which shrinks the gradient by "
            "(n − 1)/n. Here n differs from row to row, so some prompts count for less.",
            lambda r, s: real(r - total(real(r, s)) / total(s), s),
        ),
        Mistake(
            "failures-counted-as-zero",
            "The others' total is divided by G − 1, as if the unscored had earned 0. Count only "
            "those that were scored.",
            lambda r, s: real(against_others(real(r, s), torch.ones_like(s)), comparable(s)),
        ),
        Mistake(
            "unscored-given-advantage",
            "An unscored response gets an advantage, so it would be trained on a made-up reward.",
            lambda r, s: real(against_others(r, s), (total(s) > 1).expand_as(s)),
        ),
        Mistake(
            "baseline-across-prompts",
            "The baseline pools all the prompts, so it measures how hard a prompt is. Each row "
            "needs its own.",
            lambda r, s: among_scored(r.flatten(), s.flatten()).view_as(r),
        ),
        Mistake(
            "lone-response-has-no-baseline",
            "A response that is the only scored one in its row keeps its whole reward as its "
            "advantage. It has nothing to be compared with, and should get 0.",
            lambda r, s: torch.where(total(s) > 1, among_scored(r, s), real(r, s)),
        ),
        Mistake(
            "mask-times-nan",
            "Multiplying by the mask does not remove a NaN, and one NaN spoils its whole row. "
            "Choose with `torch.where`.",
            lambda r, s: among_scored(r, s) + 0 * total(r),
            numerical=True,
        ),
        Mistake(
            "zero-over-zero",
            "When a row has fewer than two scored responses there are no others, and their mean "
            "is 0/0. Give such a row advantages of 0.",
            lambda r, s: against_others(r, s) * s,
            numerical=True,
        ),
        Mistake(
            "off-by-one",
            "The others' total is divided by the number scored, which includes this one.",
            lambda r, s: real(
                real(r, s) - (total(real(r, s)) - real(r, s)) / total(s), comparable(s)
            ),
        ),
        Mistake(
            "unscored-in-baseline",
            "An unscored reward may be any number, and not only NaN. Go by `scored`.",
            lambda r, s: real(r - (total(r.nan_to_num()) - r) / (total(s) - 1), comparable(s)),
        ),
    ],
)


def live_advantage(
    logp: Tensor, ref_logp: Tensor, reward: Tensor, baseline: Tensor, beta: float
) -> Tensor:
    return reward - beta * (logp - ref_logp) - baseline[:, None]


def with_baselines() -> Iterator[Inputs]:
    yield {
        "logp": floats([[-1]]),
        "ref_logp": floats([[-2]]),
        "reward": floats([[1]]),
        "baseline": floats([0.25]),
        "beta": 0.5,
    }
    for draw in draws(2, least=2):
        yield {
            "logp": draw.token_logp(),
            "ref_logp": draw.token_logp(),
            "reward": draw.normal(),
            "baseline": draw.per_row(),
            "beta": draw.choice(0.2, 2.0),
        }


def with_spare_samples(answer: Function, sampled: Sampled) -> Tensor:
    """The first four of each group serve only to make its baseline."""
    logp, ref_logp = sampled.logp.sum(-1)[:, 4:], sampled.ref_logp.sum(-1)[:, 4:]
    baseline = sampled.shaped[:, :4].mean(-1)
    return answer(logp, ref_logp, sampled.reward[:, 4:], baseline, sampled.beta)


reinforce_loss = Exercise(
    "reinforce_loss",
    solution=lambda logp, *rest: -(live_advantage(logp, *rest).detach() * logp).mean(),
    planted=lambda logp, *rest: -(live_advantage(logp, *rest) * logp).mean(),
    cases=with_baselines,
    gradient=["logp"],
    plug=as_loss(with_spare_samples),
    hints=[
        "The value is right, so think about what `backward` does with it.",
        "The gradient should be −advantage × ∇logp. In how many places does `logp` appear?",
        "The advantage has to be a constant, as far as autograd is concerned.",
    ],
    mistakes=[
        Mistake(
            "wrong-factor-detached",
            "Now the gradient flows only through the KL term, and the reward has no effect. It "
            "is the advantage that must be constant, and `logp` that must carry the gradient.",
            lambda logp, *rest: -(live_advantage(logp, *rest) * logp.detach()).mean(),
        ),
        Mistake(
            "kl-left-out",
            "That removes the stray gradient by removing the KL term. Keep its value.",
            lambda logp, ref, reward, baseline, beta: -((reward - baseline[:, None]) * logp).mean(),
        ),
        Mistake(
            "baseline-broadcast-across",
            "`baseline` has one number for each prompt. Without `[:, None]` it lines up with the "
            "group axis.",
            lambda p, ref, r, baseline, beta: (
                -((r - beta * (p - ref) - baseline).detach() * p).mean()
            ),
        ),
    ],
)

EXERCISES = [best_baseline, partial_leave_one_out, reinforce_loss]
