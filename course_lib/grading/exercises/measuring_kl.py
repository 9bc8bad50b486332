"""Exercises for chapter 05."""

from collections.abc import Callable, Iterator
from math import log
from typing import Any

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Probe
from course_lib.grading.exercises.inputs import Draw, draws, floats, floats32
from course_lib.grading.exercises.plugs import Sampled, as_loss
from course_lib.maths import k1, k2, k3, leave_one_out

k3_slope = Exercise(
    "k3_slope",
    solution=lambda: 0.5,
    tolerance=0.005,
    hints=[
        "Differentiating k3 gives the weight 1 − π_ref/π on the score.",
        "The score is 1 − π(A) = 0.2 if A is sampled, and −π(A) = −0.8 if B is.",
        "Average weight × score over the two samples, with their chances under π.",
    ],
    mistakes=[
        Mistake(
            "true-gradient",
            "That is the gradient of KL(π ‖ π_ref), which is what the trainer meant to get. k3 "
            "as a loss gives something else.",
            lambda: 0.16 * (log(0.8 / 0.3) - log(0.2 / 0.7)),
        ),
        Mistake(
            "value-not-gradient",
            "That is k3's average value, the KL. The question is about its gradient.",
            lambda: 0.8 * log(0.8 / 0.3) + 0.2 * log(0.2 / 0.7),
        ),
        Mistake("k1-not-k3", "That is what k1 gives as a loss. k3's weight varies.", lambda: 0),
        Mistake(
            "step-not-gradient",
            "That is the way that the logit will move. A loss's gradient points the other way.",
            lambda: -0.5,
        ),
    ],
)


def plain_k3(drift: Tensor) -> Tensor:
    return (-drift).exp() - 1 + drift


def drifting() -> Iterator[Inputs]:
    for logp, ref_logp in [(-1, -2), (-2, -1), (-1, -1), (-4.5, -1), (-1, -9), (-1, -14)]:
        yield {"logp": floats([logp]), "ref_logp": floats([ref_logp]), "cap": 10.0}
    for logp, ref_logp, cap in [(-1, -17, 20.0), (-4.5, -1, 50.0), (-4, -1, 1.0), (0, -50, 100.0)]:
        yield {"logp": floats([logp]), "ref_logp": floats([ref_logp]), "cap": cap}
    for logp, ref_logp in [(-100, 0), (0, -100), (-1000, 0)]:
        yield {"logp": floats32([logp]), "ref_logp": floats32([ref_logp]), "cap": 10.0}
    yield {"logp": floats32([-100]), "ref_logp": floats32([0]), "cap": 100.0}
    for draw in draws(3, least=2):
        yield {"logp": 2 * draw.token_logp(), "ref_logp": draw.token_logp(), "cap": 2.0}


def ratio(logp: Tensor) -> Tensor:
    return (logp - logp.detach()).exp()


def with_fine(sampled: Sampled, fine: Tensor) -> Tensor:
    gain = leave_one_out(sampled.reward) * sampled.logp.sum(-1)
    return (sampled.beta * fine - gain).mean()


def with_k3_fine(answer: Function, sampled: Sampled) -> Tensor:
    logp = sampled.logp.sum(-1)
    return with_fine(sampled, ratio(logp) * answer(logp, sampled.ref_logp.sum(-1), 50.0))


capped_k3 = Exercise(
    "capped_k3",
    solution=lambda logp, ref_logp, cap: k3(logp - ref_logp, cap),
    cases=drifting,
    gradient=["logp"],
    plug=as_loss(with_k3_fine),
    hints=[
        "Start with k3 of ℓ = logp − ref_logp and `.clamp(max=cap)`, and read what the check says.",
        "Going backwards, the clamp passes on a gradient of 0, and the exp multiplies it by its "
        "own value. What is 0 × ∞?",
        "Keep the exp from overflowing: limit ℓ from below first, at a point where k3 is "
        "already far above any cap.",
    ],
    mistakes=[
        Mistake(
            "log-ratio-upside-down",
            "The exponent is −ℓ, so that the ratio is π_ref/π and averages 1. With exp(ℓ) − 1 − ℓ "
            "the average is no longer the KL.",
            lambda logp, ref_logp, cap: k3(ref_logp - logp, cap),
        ),
        Mistake(
            "cap-left-out",
            "The result can exceed `cap`.",
            lambda logp, ref_logp, cap: plain_k3(logp - ref_logp),
        ),
        Mistake(
            "log-ratio-capped",
            "`cap` limits ℓ here, and it should limit k3 itself.",
            lambda logp, ref_logp, cap: plain_k3((logp - ref_logp).clamp(-cap, cap)),
        ),
        Mistake(
            "log-ratio-capped",
            "ℓ is limited to ±cap, and that also bites where k3 is still below the cap.",
            lambda logp, ref_logp, cap: k3((logp - ref_logp).clamp(-cap, cap), cap),
        ),
        Mistake(
            "minus-one-left-out",
            "k3 should be 0 where the two policies agree. The −1 is missing.",
            lambda logp, ref_logp, cap: (k3(logp - ref_logp) + 1).clamp_max(cap),
        ),
        Mistake(
            "k3-exp-overflow",
            "The exp overflows before the cap is applied. The cap repairs the value, but the "
            "gradient is 0 × ∞, which is NaN. Limit what goes into the exp.",
            lambda logp, ref_logp, cap: plain_k3(logp - ref_logp).clamp_max(cap),
            numerical=True,
        ),
        Mistake(
            "log-ratio-capped",
            "ℓ is limited from above too. On that side k3 grows only like ℓ, and is cut off while "
            "still below the cap.",
            lambda logp, ref_logp, cap: k3((logp - ref_logp).clamp(-20, 20), cap),
        ),
        Mistake(
            "log-ratio-capped",
            "The limit on ℓ is tied to `cap`. That bites too early for a small cap, and too late "
            "for a large one. A fixed limit will do.",
            lambda logp, ref_logp, cap: plain_k3((logp - ref_logp).clamp_min(-cap)).clamp_max(cap),
        ),
        Mistake(
            "log-ratio-capped",
            "That limits exp(−ℓ) to the cap, but k3 is smaller than exp(−ℓ), and so stops short "
            "of it.",
            lambda logp, ref_logp, cap: k3((logp - ref_logp).clamp_min(-log(cap)), cap),
        ),
    ],
)


def every_response(logits: Tensor) -> Tensor:
    """(prompt, group, token) log-probabilities, for a language of one token or of two."""
    logp = logits.log_softmax(-1)
    if len(logp) == 1:
        return logp[..., None]
    return torch.stack([logp[0, :, None].expand_as(logp[1:]), logp[1:]], -1)


def on_average(answer: Function) -> Function:
    def average(logits: Tensor, ref_logits: Tensor) -> Any:
        logp = every_response(logits)
        terms = answer(logp, every_response(ref_logits))
        if not isinstance(terms, Tensor):
            return terms
        if terms.shape != logp.shape[:-1]:
            raise ValueError(
                f"`logp` has the shape {tuple(logp.shape)}, and the result {tuple(terms.shape)}. "
                "Return one number for each response."
            )
        return (logp.detach().sum(-1).exp() * terms).sum()

    return average


def small_languages() -> Iterator[Inputs]:
    yield {"logits": floats([[0.8, 0.2]]).log(), "ref_logits": floats([[0.3, 0.7]]).log()}
    for shape, spread in [((1, 3), 1), ((3, 2), 1), ((4, 3), 1), ((4, 3), 2)]:
        draw = Draw(shape, seed=spread)
        yield {"logits": spread * draw.normal(), "ref_logits": draw.normal()}


def per_response(term: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda logp, ref_logp: term(logp.sum(-1), (logp - ref_logp).sum(-1))


def per_token(term: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda logp, ref_logp: term(logp, logp - ref_logp).sum(-1)


kl_loss = Exercise(
    "kl_loss",
    solution=per_response(lambda logp, drift: ratio(logp) * k3(drift)),
    cases=small_languages,
    gradient=["logits"],
    probe=Probe(
        on_average,
        "Your function was averaged exactly over every response of a small language. The first "
        "row of its logits is for the first token, and any others for the second.",
    ),
    plug=as_loss(lambda f, sampled: with_fine(sampled, f(sampled.logp, sampled.ref_logp))),
    hints=[
        "Treat the two demands apart. Which estimators have the right average value? Which uses "
        "have the right average gradient?",
        "A token's choice also affects the later tokens' KL, so work with whole responses.",
        "`x - x.detach()` is 0, with the gradient of x. Added to a detached value, it gives that "
        "value any gradient you like.",
    ],
    mistakes=[
        Mistake(
            "k1-in-loss",
            "The logged KL is right. But the gradient of ℓ is just the score, in which the "
            "reference does not appear and which averages to zero. There is no leash at all.",
            per_response(lambda logp, drift: k1(drift)),
        ),
        Mistake(
            "kl-loss-detached",
            "The value is right, but it carries no gradient, so adding it to a loss does nothing.",
            per_response(lambda logp, drift: drift.detach()),
        ),
        *(
            Mistake(
                "k3-in-loss-biased-gradient",
                "k3 has the right value, but differentiating it gives the gradient of the "
                "forward KL, KL(π_ref ‖ π). That misses the effect on which samples are drawn.",
                applied(lambda logp, drift: k3(drift)),
            )
            for applied in (per_response, per_token)
        ),
        *(
            Mistake(
                "k2-value-biased",
                "k2 is a biased estimate, so the logged number would not be the KL.",
                applied(lambda logp, drift: k2(drift)),
            )
            for applied in (per_response, per_token)
        ),
        Mistake(
            "later-kl-ignored",
            "This is right for responses of one token. Applied to each token apart, it leaves "
            "out that a token also decides which prefixes come later, and so their KL.",
            per_token(lambda logp, drift: ratio(logp) * drift),
        ),
        Mistake(
            "surrogate-value",
            "The gradient is right. But the value of ℓ × log π means nothing, and it is logged.",
            per_response(lambda logp, drift: drift.detach() * logp),
        ),
        Mistake(
            "k3-in-reward",
            "With k3 detached, the weight on the score is k3 itself, where it should be ℓ.",
            per_response(lambda logp, drift: ratio(logp) * k3(drift).detach()),
        ),
        Mistake(
            "mean-not-sum",
            "The tokens are averaged. A response's KL is the sum of its tokens'.",
            lambda logp, ref_logp: ratio(logp.sum(-1)) * (logp - ref_logp).mean(-1),
        ),
        Mistake(
            "ratio-to-the-reference",
            "The importance ratio compares π with a detached copy of itself, and equals 1. This "
            "one compares it with the reference.",
            per_response(lambda logp, drift: drift.exp() * k3(drift)),
        ),
    ],
)

EXERCISES = [k3_slope, capped_k3, kl_loss]
