"""Exercises for chapter 07."""

from collections.abc import Iterator
from math import log

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, slips_of
from course_lib.grading.exercises.group_advantages import grpo_advantage
from course_lib.grading.exercises.inputs import draws, floats, real
from course_lib.grading.exercises.plugs import Sampled, as_loss
from course_lib.grading.exercises.slips import masking_slips
from course_lib.maths import leave_one_out


def microbatches() -> Iterator[Inputs]:
    masks = floats([[[1, 0, 0]], [[1, 1, 1]]])
    yield {"per_token": floats([[4, 2]]), "masks": floats([[[1, 1]]]), "index": 0}
    yield {"per_token": floats([[4, 9, 9]]), "masks": masks, "index": 0}
    yield {"per_token": floats([[1, 1, 1]]), "masks": masks, "index": 1}
    for draw in draws(3, least=2, wide=True):
        index = draw.choice(*range(draw.shape[0]))
        yield {"per_token": draw.normal()[0].clone(), "masks": draw.mask(), "index": index}
    masks = floats([[[1, 0, 0]], [[1, 1, 0]], [[1, 1, 1]]])
    yield {"per_token": floats([[4, 2, 1]]), "masks": masks, "index": 2}


def accumulated(answer: Function, sampled: Sampled) -> Tensor:
    """Each prompt's group is one micro-batch."""
    losses = -leave_one_out(sampled.shaped)[..., None] * sampled.logp
    return torch.stack([answer(loss, sampled.batch.mask, i) for i, loss in enumerate(losses)]).sum()


def share_of_loss(
    per_token: Tensor,
    masks: Tensor,
    index: int,
    *,
    own: Function = lambda masks, index: masks[index],
    masked: Function = real,
    summed: Function = lambda x, mask: x.sum(),
    count: Function = lambda masks, mask: masks.sum(),
) -> Tensor:
    mask = own(masks, index)
    return summed(masked(per_token, mask), mask) / count(masks, mask)


slip = slips_of(share_of_loss)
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
        slip(
            "mean-of-microbatch-means",
            "Each micro-batch is averaged on its own, so one with few tokens weighs as much as "
            "one with many. The loss then depends on how the batch happened to be cut.",
            count=lambda masks, mask: mask.sum() * len(masks),
        ),
        slip(
            "own-tokens-only",
            "This divides by the micro-batch's own tokens. The shares would add up to a sum of "
            "means, and not to the mean over all the tokens.",
            count=lambda masks, mask: mask.sum(),
        ),
        slip(
            "mean-per-response",
            "This averages within each response first, as GRPO did. That is a loss of its own, "
            "but here every token should weigh the same.",
            summed=lambda x, mask: (x.sum(-1) / mask.sum(-1)).mean(),
            count=lambda masks, mask: len(masks),
        ),
        *masking_slips(slip, "The padding's losses are in the sum."),
        slip(
            "padding-counted",
            "The count below the line includes the padding.",
            count=lambda masks, mask: masks.numel(),
        ),
        slip(
            "padding-counted",
            "This divides by the micro-batch's own slots, padding included. Divide by the whole "
            "batch's real tokens.",
            count=lambda masks, mask: mask.numel(),
        ),
        slip(
            "divided-twice",
            "This also divides by the number of micro-batches. The count of all their tokens "
            "already allows for that.",
            count=lambda masks, mask: masks.sum() * len(masks),
        ),
        slip(
            "shares-averaged",
            "These shares would have to be averaged to give the mean. They are added up.",
            count=lambda masks, mask: masks.sum() / len(masks),
        ),
        slip(
            "wrong-count",
            "This divides by the number of micro-batches, and not of real tokens.",
            count=lambda masks, mask: len(masks),
        ),
        slip(
            "wrong-count",
            "This divides by the number of responses, and not of real tokens.",
            count=lambda masks, mask: len(masks) * len(mask),
        ),
        slip(
            "index-ignored",
            "Every micro-batch gets the first one's mask.",
            own=lambda masks, index: masks[0],
        ),
        slip(
            "off-by-one",
            "It uses the mask of the micro-batch before this one.",
            own=lambda masks, index: masks[index - 1],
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
