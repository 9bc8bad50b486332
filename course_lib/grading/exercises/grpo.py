"""Exercises for chapter 07."""

from collections.abc import Iterator
from functools import partial
from math import log

import torch
from torch import Tensor

from course_lib.core import Route, World
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug
from course_lib.grading.exercises.inputs import draws, floats, floats32, real
from course_lib.grading.exercises.plugs import Sampled, as_loss
from course_lib.grading.trial import group_in
from course_lib.maths import leave_one_out, mean_over_tokens
from course_lib.routes import GRPO


def standardised(rows: Tensor, correction: int = 1, power: int = 1) -> Tensor:
    scaled = (rows - rows.mean(-1, True)) / rows.std(
        -1, correction=correction, keepdim=True
    ) ** power
    return real(scaled, rows.amax(-1, True) > rows.amin(-1, True))


def by_group(reward: Tensor, group: int, correction: int = 1, power: int = 1) -> Tensor:
    return standardised(reward.view(-1, group), correction, power).flatten()


def unguarded(reward: Tensor, group: int, epsilon: float) -> Tensor:
    rows = reward.view(-1, group)
    return ((rows - rows.mean(-1, True)) / (rows.std(-1, keepdim=True) + epsilon)).flatten()


def flat_rewards() -> Iterator[Inputs]:
    for reward in ([0, 1], [1, 1], [0, 1, 10, 11], [0, 0.01], [1, 1, 0, 1]):
        yield {"reward": floats(reward), "group": 2}
    yield {"reward": floats([1, 0, 1]), "group": 3}
    # Which equal rewards leave a residue depends on the order of summation, so there are several.
    for values, group in [([0.7], 8), ([70.7], 8), ([0.1, 0.3, 70.7], 7), ([0.1, 0.7, 0.9], 12)]:
        yield {"reward": floats32(values).repeat_interleave(group), "group": group}
    for draw in draws(2, least=3):
        yield {"reward": draw.normal().flatten(), "group": draw.shape[1]}


def with_advantage(answer: Function, world: World, _: float) -> Route:
    def advantage(reward: Tensor, _: bool) -> Tensor:
        return answer(reward.flatten(), reward.shape[-1]).view_as(reward)

    return GRPO(2 * group_in(world), kl_in="reward", epochs=1, advantage=advantage)


grpo_advantage = Exercise(
    "grpo_advantage",
    solution=by_group,
    cases=flat_rewards,
    plug=Plug(with_advantage),
    hints=[
        "Reshape to one row for each prompt, work along the rows, and flatten again.",
        "The mean of eight float32 copies of 0.7 need not be exactly 0.7. What is that error, "
        "divided by a std of next to nothing?",
        "Find the equal groups by comparing the rewards themselves, such as the largest with the "
        "smallest, and choose 0 for them with `torch.where`.",
    ],
    mistakes=[
        Mistake(
            "normalised-across-prompts",
            "The mean and the std come from the whole batch. The advantage then says mostly that "
            "a prompt was easy, and little about which of its responses was better.",
            lambda reward, group: standardised(reward),
        ),
        Mistake(
            "groups-interleaved",
            "The reshape mixes the prompts. A group's rewards are neighbours, so `group` is the "
            "last axis.",
            lambda reward, group: standardised(reward.view(group, -1).T).T.flatten(),
        ),
        Mistake(
            "population-std",
            "This std divides by G, as the chapter's did. Here it should divide by G − 1.",
            partial(by_group, correction=0),
        ),
        Mistake("std-left-out", "The division by the std is missing.", partial(by_group, power=0)),
        Mistake("variance-not-std", "That divides by the variance.", partial(by_group, power=2)),
        Mistake(
            "constant-group-roundoff",
            "In float32, the mean of equal rewards can be off by a rounding error. Divided by a "
            "tiny std, that becomes a real advantage, and the model learns from nothing. A small "
            "number added to the std does not prevent it: test for equal rewards.",
            # Made wrong on every float32 case, since any of them may round badly for a learner.
            lambda reward, group: unguarded(reward, group, 1e-8) + (reward.dtype == torch.float32),
            numerical=True,
        ),
        Mistake(
            "zero-over-zero",
            "A group of equal rewards has a std of 0, and its advantages become 0/0.",
            partial(unguarded, epsilon=0),
            numerical=True,
        ),
        Mistake(
            "normalised-across-prompts",
            "The mean is each group's own, but the std comes from the whole batch.",
            lambda reward, group: by_group(reward, group, power=0) / (reward.std() + 1e-8),
        ),
    ],
)


def microbatches() -> Iterator[Inputs]:
    masks = floats([[[1, 0, 0]], [[1, 1, 1]]])
    yield {"per_token": floats([[4, 2]]), "masks": floats([[[1, 1]]]), "index": 0}
    yield {"per_token": floats([[4, 9, 9]]), "masks": masks, "index": 0}
    yield {"per_token": floats([[1, 1, 1]]), "masks": masks, "index": 1}
    for draw in draws(3, least=2):
        index = draw.choice(*range(draw.shape[0]))
        yield {"per_token": draw.normal()[0].clone(), "masks": draw.mask(), "index": index}


def accumulated(answer: Function, sampled: Sampled) -> Tensor:
    """Each prompt's group is one micro-batch."""
    losses = -leave_one_out(sampled.shaped)[..., None] * sampled.logp
    return torch.stack([answer(loss, sampled.batch.mask, i) for i, loss in enumerate(losses)]).sum()


microbatch_loss = Exercise(
    "microbatch_loss",
    solution=lambda per_token, masks, i: real(per_token, masks[i]).sum() / masks.sum(),
    cases=microbatches,
    gradient=["per_token"],
    plug=as_loss(accumulated),
    hints=[
        "Write the loss of the whole batch as one fraction. What is above the line, and below?",
        "Only the part above the line splits into micro-batches.",
    ],
    mistakes=[
        Mistake(
            "mean-of-microbatch-means",
            "Each micro-batch is averaged on its own, so one with few tokens weighs as much as "
            "one with many. The loss then depends on how the batch happened to be cut.",
            lambda per_token, masks, i: mean_over_tokens(per_token, masks[i]) / len(masks),
        ),
        Mistake(
            "own-tokens-only",
            "This divides by the micro-batch's own tokens. The shares would add up to a sum of "
            "means, and not to the mean over all the tokens.",
            lambda per_token, masks, i: mean_over_tokens(per_token, masks[i]),
        ),
        Mistake(
            "mean-per-response",
            "This averages within each response first, as GRPO did. That is a loss of its own, "
            "but here every token should weigh the same.",
            lambda x, masks, i: (real(x, masks[i]).sum(-1) / masks[i].sum(-1)).mean() / len(masks),
        ),
        Mistake(
            "padding-counted",
            "The padding's losses are in the sum.",
            lambda per_token, masks, i: per_token.sum() / masks.sum(),
        ),
        Mistake(
            "padding-counted",
            "The count below the line includes the padding.",
            lambda per_token, masks, i: real(per_token, masks[i]).sum() / masks.numel(),
        ),
    ],
)

grpo_leash = Exercise(
    "grpo_leash",
    solution=lambda: 1 / (0.5 / 0.1 - 0.5 / 0.9),
    tolerance=0.003,
    hints=[
        "Write π = b π_ref / (ν − r) once for the wrong answer and once for the right one.",
        "They give ν = 0.5 b / 0.1, and ν − 1 = 0.5 b / 0.9.",
        "Subtract one from the other, and ν is gone.",
    ],
    mistakes=[
        Mistake(
            "target-assumed",
            "That is the β at which π* is right 90% of the time. GRPO has another formula.",
            lambda: 1 / log(9),
        ),
        Mistake("nu-not-b", "That is ν. The question asks for b.", lambda: 1.125),
        Mistake(
            "reference-left-out",
            "π_ref is missing from the formula. It is 0.5 for each response.",
            lambda: 0.1125,
        ),
    ],
)

EXERCISES = [grpo_advantage, microbatch_loss, grpo_leash]
