"""The exercise on whitening, for chapter 06."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import sub

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Symptom, slips_of
from course_lib.grading.exercises.inputs import draws, floats, real
from course_lib.grading.exercises.plugs import Sampled, as_loss
from course_lib.grading.exercises.slips import inverted, unmasked
from course_lib.grading.symptoms import always, blows_up, is_a_number
from course_lib.maths import leave_one_out


def padded_advantages() -> Iterator[Inputs]:
    for values, mask in [
        ([1, 5], [1, 1]),
        ([2, 2], [1, 1]),
        ([1, 5, 9], [1, 1, 0]),
        ([1, 5, 1e9], [1, 1, 0]),
        ([40] + [0] * 127, [1] * 128),  # an outlier, which a clamp would cut short
        ([0, 0.00002, 0], [1, 1, 0]),
    ]:
        yield {"advantage": floats([[values]]), "mask": floats([[mask]])}
    for draw in draws(3, least=2):
        yield {"advantage": 3 * draw.normal(), "mask": draw.mask()}


def with_whitening(answer: Function, sampled: Sampled) -> Tensor:
    mask = sampled.batch.mask
    advantage = answer(leave_one_out(sampled.shaped)[..., None] * mask, mask)
    return -(advantage * sampled.logp).sum(-1).mean()


@dataclass(frozen=True)
class Scope:
    """What a mean is taken over. The padding may get into its sum, its count, or both."""

    axes: tuple[int, ...] = (0, 1, 2)
    sums_padding: bool = False
    counts_padding: bool = False

    def mean(self, values: Tensor, mask: Tensor, spare: int = 0) -> Tensor:
        summed = values if self.sums_padding else real(values, mask)
        counted = torch.ones_like(mask) if self.counts_padding else mask
        return summed.sum(self.axes, True) / (counted.sum(self.axes, True) - spare).clamp_min(1)


REAL_TOKENS, EVERY_SLOT = Scope(), Scope(sums_padding=True, counts_padding=True)


def whitened(
    values: Tensor,
    mask: Tensor,
    *,
    given: Function = unmasked,
    mean_over: Scope = REAL_TOKENS,
    std_over: Scope = REAL_TOKENS,
    std_has_own_mean: bool = False,
    spare: int = 0,
    scale: Function = lambda variance: variance.sqrt() + 1e-6,
    centred: Function = sub,
    result: Function = real,
) -> Tensor:
    values = given(values, mask)
    mean = mean_over.mean(values, mask)
    centre = std_over.mean(values, mask) if std_has_own_mean else mean
    variance = std_over.mean((values - centre).square(), mask, spare)
    return result(centred(values, mean) / scale(variance), mask)


slip = slips_of(whitened)


def wrong_scope(name: str, scope: Scope, fault: str) -> Iterator[Mistake]:
    """In both statistics or in one, whether or not the std is taken about the subtracted mean."""
    remedy = "Take one mean and one std, over the batch's real tokens."
    yield slip(
        name, f"Both the mean and the std {fault}. {remedy}", mean_over=scope, std_over=scope
    )
    for what, step in [("mean", "mean_over"), ("std", "std_over")]:
        why = f"The values behind the {what} {fault}. {remedy}"
        yield slip(name, why, **{step: scope})
        yield slip(name, why, **{step: scope}, std_has_own_mean=True)


def std_of(case: Inputs) -> float:
    return case["advantage"][case["mask"] > 0].std(correction=0).item()


ZEROS_COUNT = "The padding is set to 0, but those zeros still count in"
masked_whiten = Exercise(
    "masked_whiten",
    solution=whitened,
    cases=padded_advantages,
    plug=as_loss(with_whitening),
    hints=[
        "A masked mean is `(x * mask).sum() / mask.sum()`. You need two of them.",
        "The variance is the masked mean of the squared differences from the mean.",
        "Subtracting the mean has moved the padding away from 0. Mask the result once more.",
    ],
    mistakes=[
        *wrong_scope("padding-counted", EVERY_SLOT, "include the padding"),
        *wrong_scope("padding-counted", Scope(sums_padding=True), "are summed with the padding"),
        *wrong_scope("padding-counted", Scope(counts_padding=True), "are counted with the padding"),
        *wrong_scope("whitened-per-response", Scope((2,)), "come from one response at a time"),
        *wrong_scope("whitened-per-prompt", Scope((1, 2)), "come from one prompt at a time"),
        *wrong_scope("whitened-per-position", Scope((0, 1)), "come from one position at a time"),
        slip(
            "padding-counted",
            f"{ZEROS_COUNT} the mean and the std.",
            given=real,
            mean_over=EVERY_SLOT,
            std_over=EVERY_SLOT,
        ),
        slip("padding-counted", f"{ZEROS_COUNT} the std.", given=real, std_over=EVERY_SLOT),
        slip(
            "padding-counted",
            f"{ZEROS_COUNT} the std.",
            given=real,
            std_over=EVERY_SLOT,
            std_has_own_mean=True,
        ),
        slip(
            "padding-counted",
            "Subtracting the mean moved the padding away from 0, and it got into the variance. "
            "Mask again before you square.",
            given=real,
            std_over=Scope(sums_padding=True),
        ),
        slip(
            "variance-not-std",
            "The square root is missing.",
            scale=lambda variance: variance + 1e-6,
        ),
        slip("std-left-out", "The division by the std is missing.", scale=torch.ones_like),
        slip("mean-left-out", "The mean is not subtracted.", centred=lambda values, mean: values),
        slip(
            "sample-std",
            "This std divides by n − 1, as `torch.std` does unless told otherwise. Many "
            "libraries do, but here it should divide by n.",
            spare=1,
        ),
        Mistake(
            "epsilon-differs",
            "It is off where the std is tiny. Add 1e-6 to the std, after the square root.",
            partial(whitened, scale=lambda variance: (variance + 1e-6).sqrt()),
            Symptom(lambda case: 0 < std_of(case) < 0.01, always(is_a_number)),
        ),
        Mistake(
            "zero-over-zero",
            "When all the advantages are equal the std is 0. Add 1e-6 to it.",
            partial(whitened, scale=torch.sqrt),
            Symptom(lambda case: std_of(case) < 0.01, lambda misses: any(map(blows_up, misses))),
        ),
        slip(
            "padding-not-zero",
            "The real tokens are right, but the padding is no longer 0. Mask the result.",
            result=unmasked,
        ),
        slip(
            "padding-not-zero",
            "The real tokens are right, but subtracting the mean moved the padding away from 0. "
            "Mask the result.",
            given=real,
            result=unmasked,
        ),
        Mistake(
            "padding-not-zero",
            "The real tokens are right, but the padding keeps its old values. It should get 0.",
            lambda x, mask: whitened(x, mask) + inverted(x, mask),
        ),
    ],
)
