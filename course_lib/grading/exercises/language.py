"""Exercises for chapter 01."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Inputs, Mistake
from course_lib.grading.exercises.inputs import draws, floats, picked, real

FIRST, SECOND, THEN_END = 4.5 / 6.5, 3.5 / 6, 3.5 / 5

fitted_probability = Exercise(
    "fitted_probability",
    solution=lambda: FIRST * SECOND * THEN_END,
    tolerance=0.01,
    hints=[
        "There are three factors: `1` after nothing, `2` after `1`, and the end after `1 2`.",
        "Each is (count + ½) over the sum of (count + ½) for all the tokens allowed there.",
        "Four of the five attempts start with `1`, and three tokens may come first, so the first "
        "factor is 4.5 / 6.5.",
        "Four attempts reach the prefix `1`: three go on with `2`, and one ends. Four tokens are "
        "allowed there, so the second factor is 3.5 / 6.",
    ],
    mistakes=[
        Mistake(
            "end-token-forgotten",
            "That is the chance that a response starts with `1 2`. It must also stop there.",
            lambda: FIRST * SECOND,
        ),
        Mistake(
            "not-smoothed",
            "That is the response's share of the corpus. Add ½ to every count first.",
            lambda: 3 / 5,
        ),
        Mistake(
            "ending-not-counted",
            "The attempt `1` also reaches the prefix `1`. Its next token is the end token.",
            lambda: FIRST * 3.5 / 5 * THEN_END,
        ),
        Mistake(
            "end-allowed-first",
            "Nearly. A response cannot be empty, so only three tokens share the first step.",
            lambda: 4.5 / 7 * SECOND * THEN_END,
        ),
    ],
)


def logits_and_tokens() -> Iterator[Inputs]:
    yield {"logits": floats([[[[2, 1, 0]]]]), "tokens": torch.tensor([[[1]]])}
    yield {"logits": floats([[[[2, 1, 0], [0, 3, 1]]]]), "tokens": torch.tensor([[[0, 2]]])}
    yield {"logits": floats([[[[900, 0]]]]), "tokens": torch.tensor([[[1]]])}
    for draw in draws(3):
        yield {"logits": draw.normal(6), "tokens": draw.integers(0, 6)}


token_logp = Exercise(
    "token_logp",
    solution=lambda logits, tokens: picked(logits.log_softmax(-1), tokens),
    cases=logits_and_tokens,
    gradient=["logits"],
    hints=[
        "First turn the logits into log-probabilities along the vocabulary axis. Then pick.",
        "`x.gather(-1, index)` picks along the last axis. `index` needs as many axes as `x`.",
        "`tokens[..., None]` adds the axis, and `.squeeze(-1)` takes it off again.",
    ],
    mistakes=[
        Mistake(
            "logits-not-normalised",
            "These are the raw logits. They become log-probabilities only after a log-softmax.",
            picked,
        ),
        Mistake(
            "probability-not-log",
            "These are probabilities, and their logs are wanted.",
            lambda logits, tokens: picked(logits.softmax(-1), tokens),
        ),
        Mistake(
            "softmax-over-positions",
            "The softmax runs along the token axis. The choice is among the vocabulary, the last.",
            lambda logits, tokens: picked(logits.log_softmax(-2), tokens),
        ),
        Mistake(
            "log-of-softmax-underflow",
            "Right on paper, but the softmax rounds a tiny probability to 0 before the log sees "
            "it. `log_softmax` does both at once.",
            lambda logits, tokens: picked(logits.softmax(-1).log(), tokens),
        ),
        Mistake(
            "squeezed-every-axis",
            "A bare `.squeeze()` also removes the prompt and group axes when they have length 1. "
            "Name the axis: `.squeeze(-1)`.",
            lambda logits, tokens: picked(logits.log_softmax(-1), tokens).squeeze(),
        ),
    ],
)


def padded_logp() -> Iterator[Inputs]:
    yield {"logp": floats([[[-1, -2]]]), "mask": floats([[[1, 1]]])}
    yield {"logp": floats([[[-1, -2, -4]]]), "mask": floats([[[1, 1, 0]]])}
    yield {"logp": floats([[[-1, -inf]]]), "mask": floats([[[1, 0]]])}
    for draw in draws(3):
        yield {"logp": draw.token_logp(), "mask": draw.mask()}


response_logp = Exercise(
    "response_logp",
    solution=lambda logp, mask: real(logp, mask).sum(-1),
    cases=padded_logp,
    gradient=["logp"],
    hints=[
        "By the chain rule, a response's log-probability is a sum over its real tokens.",
        "What is 0 × ∞ in floating point?",
        "`torch.where(condition, a, b)` chooses between values without doing arithmetic on them.",
    ],
    mistakes=[
        Mistake(
            "padding-counted",
            "The padding is in the sum, so a response's probability would depend on the longest "
            "response in its batch.",
            lambda logp, mask: logp.sum(-1),
        ),
        Mistake(
            "mask-times-infinity",
            "Multiplying by the mask works until the padding holds −∞, since 0 × ∞ is NaN. "
            "Replace the padding instead of multiplying it.",
            lambda logp, mask: (logp * mask).sum(-1),
        ),
        Mistake(
            "mean-not-sum",
            "That is the mean over tokens. Probabilities multiply, so their logs add.",
            lambda logp, mask: real(logp, mask).sum(-1) / mask.sum(-1),
        ),
        Mistake(
            "summed-over-group",
            "The sum runs across the responses of a group. It should run along the last axis.",
            lambda logp, mask: real(logp, mask).sum(1),
        ),
    ],
)


def ends_so_far(tokens: Tensor, end: int) -> Tensor:
    return (tokens == end).cumsum(-1)


def up_to_first_end(tokens: Tensor, end: int) -> Tensor:
    return ends_so_far(tokens, end) - (tokens == end).long() == 0


def padded_tokens() -> Iterator[Inputs]:
    for tokens, end in [([5, 7, 0, 0], 0), ([5, 7], 0), ([0, 0], 0), ([0, 5, 9, 9], 9)]:
        yield {"tokens": torch.tensor([[tokens]]), "end": end}
    for draw in draws(3):
        yield {"tokens": torch.where(draw.mask() > 0, draw.integers(0, 4), 4), "end": 4}


response_mask = Exercise(
    "response_mask",
    solution=up_to_first_end,
    planted=lambda tokens, end: tokens != end,
    cases=padded_tokens,
    hints=[
        "Which tokens did the policy choose? Count them in `[5, 7, 0, 0]`, where 0 is the end.",
        "The first end token is a choice, and only the later ones are padding.",
        "A token is real if no end token comes before it. `cumsum` can count those.",
    ],
    mistakes=[
        Mistake(
            "padding-kept",
            "Now the padding counts as real too. Only the first end token was chosen.",
            lambda tokens, end: torch.ones_like(tokens),
        ),
        Mistake(
            "unfinished-response-lost",
            "A response that was cut off has no end token, and all its tokens are real. `argmax` "
            "gives 0 when it finds nothing.",
            lambda tokens, end: (
                torch.arange(tokens.shape[-1]) <= (tokens == end).long().argmax(-1, keepdim=True)
            ),
        ),
        Mistake(
            "end-assumed-zero",
            "The end token is not always 0. Use the argument `end`.",
            lambda tokens, end: up_to_first_end(tokens, 0),
        ),
    ],
)

EXERCISES = [fitted_probability, token_logp, response_logp, response_mask]
