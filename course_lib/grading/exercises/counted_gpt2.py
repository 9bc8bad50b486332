"""Exercises for chapter 11."""

from collections.abc import Iterator

import torch
from torch import Tensor

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake
from course_lib.grading.exercises.inputs import Draw, draws, floats, picked, real

prefix_count = Exercise(
    "prefix_count",
    solution=lambda: 1 + 5 + 30 + 90,
    hints=[
        "The network is asked once before each slot. How many prefixes lead up to slot 1? To 2?",
        "Nothing is chosen after the fourth word, so whole responses do not count.",
    ],
    mistakes=[
        Mistake(
            "prefixes-not-shared",
            "That asks the network four times for every response. Responses share prefixes.",
            lambda: 4 * 540,
        ),
        Mistake(
            "responses-not-prefixes",
            "That counts whole responses. One row of logits serves all six last words.",
            lambda: 540,
        ),
        Mistake("empty-prefix-forgotten", "The first word needs logits too.", lambda: 125),
        *(
            Mistake("leaves-counted", "Nothing follows the fourth word.", version)
            for version in (lambda: 665, lambda: 666)
        ),
    ],
)


def next_logp(logits: Tensor, ids: Tensor) -> Tensor:
    return picked(logits[:, :-1].log_softmax(-1), ids[:, 1:])


def sequences() -> Iterator[Inputs]:
    logits = floats([[[2, 0], [0, 1], [3, 0], [0, 4]]])
    for length, prompt in [(2, 1), (3, 2), (4, 2)]:
        yield {
            "logits": logits[:, :length].clone(),
            "ids": torch.tensor([[0, 1, 1, 0][:length]]),
            "is_response": (torch.arange(length) >= prompt).double()[None],
        }
    yield {
        "logits": floats([[[900, 0], [0, 0]]]),
        "ids": torch.tensor([[0, 1]]),
        "is_response": floats([[0, 1]]),
    }
    for seed, shape in enumerate([(2, 5), (3, 6), (4, 7)]):
        draw = Draw(shape, seed)
        start = draw.integers(1, 3)[:, :1]
        end, place = start + draw.integers(1, shape[1] - 1)[:, :1], torch.arange(shape[1])
        is_response = ((place >= start) & (place < end)).double()
        yield {"logits": draw.normal(4), "ids": draw.integers(0, 4), "is_response": is_response}


sequence_logp = Exercise(
    "sequence_logp",
    solution=lambda logits, ids, mask: real(next_logp(logits, ids), mask[:, 1:]).sum(-1),
    cases=sequences,
    gradient=["logits"],
    hints=[
        "The logits at position t are about the token at t + 1. Which logits are about no token, "
        "and which token has no logits?",
        "So pair `logits[:, :-1]` with `ids[:, 1:]`.",
        "The mask describes the tokens, so it must be cut as they are.",
    ],
    mistakes=[
        Mistake(
            "mask-shifted-wrong-way",
            "The mask has lost its last column, like the logits. It describes the tokens, which "
            "lost their first. So the response's first token is dropped, and what follows its "
            "last is counted.",
            lambda logits, ids, mask: real(next_logp(logits, ids), mask[:, :-1]).sum(-1),
        ),
        Mistake(
            "logits-not-shifted",
            "Each token is looked up in its own position's logits, which have already read it. "
            "It was predicted one position earlier.",
            lambda logits, ids, mask: real(picked(logits.log_softmax(-1), ids), mask).sum(-1),
        ),
        Mistake(
            "prompt-counted",
            "The prompt and the padding are in the sum, although the policy did not choose them.",
            lambda logits, ids, mask: next_logp(logits, ids).sum(-1),
        ),
        Mistake(
            "mean-not-sum",
            "That is the mean over tokens. Probabilities multiply, so their logs add.",
            lambda z, ids, mask: real(next_logp(z, ids), mask[:, 1:]).sum(-1) / mask.sum(-1),
        ),
        Mistake(
            "logits-not-normalised",
            "These are sums of raw logits. They need a log-softmax first.",
            lambda z, ids, mask: real(picked(z[:, :-1], ids[:, 1:]), mask[:, 1:]).sum(-1),
        ),
        Mistake(
            "log-of-softmax-underflow",
            "The softmax rounds a tiny probability to 0 before the log sees it. Use `log_softmax`.",
            lambda z, ids, mask: real(next_logp(z, ids).exp().log(), mask[:, 1:]).sum(-1),
            numerical=True,
        ),
    ],
)


def filled_with(fill: float) -> Function:
    return lambda logits, allowed, tokens: picked(
        torch.where(allowed, logits, fill).log_softmax(-1), tokens
    )


def slots() -> Iterator[Inputs]:
    for logits in ([2, 1, 3], [-120, -121, -110], [-120, -121, 900]):
        allowed = torch.tensor([[True, True, False]])
        yield {"logits": floats([logits]), "allowed": allowed, "tokens": torch.tensor([1])}
    for draw in draws(2, least=3):
        tokens = draw.integers(0, draw.shape[1])[:, 0].clone()
        allowed = (draw.integers(0, 2) > 0).scatter(1, tokens[:, None], True)
        yield {"logits": draw.normal(), "allowed": allowed, "tokens": tokens}


grammar_logp = Exercise(
    "grammar_logp",
    solution=filled_with(-torch.inf),
    planted=filled_with(0.0),
    cases=slots,
    gradient=["logits"],
    hints=[
        "What probability does a logit of 0 get?",
        "A forbidden word needs exp(logit) = 0.",
        "`masked_fill` or `torch.where` can put −∞ in its place.",
    ],
    mistakes=[
        Mistake(
            "not-renormalised",
            "These are the chances among all the words, so those of the allowed ones add up to "
            "less than 1. Remove the others before the softmax.",
            lambda logits, allowed, tokens: picked(logits.log_softmax(-1), tokens),
        ),
        Mistake(
            "mask-inverted",
            "Now the allowed words are the ones ruled out.",
            lambda logits, allowed, tokens: filled_with(-torch.inf)(logits, ~allowed, tokens),
        ),
        Mistake(
            "extreme-logits",
            "This works only while the allowed logits are not far below the others. Only "
            "differences matter, and GPT-2's own are often near −100. Rule the others out with "
            "−∞ before the softmax, and stay with logs.",
            filled_with(-100.0),
            numerical=True,
        ),
        Mistake(
            "mask-times-infinity",
            "0 × ∞ is NaN, so this spoils the allowed words. Choose with `masked_fill` or `where`.",
            lambda logits, allowed, tokens: picked(
                (logits - ~allowed * torch.inf).log_softmax(-1), tokens
            ),
        ),
    ],
)

EXERCISES = [prefix_count, grammar_logp, sequence_logp]
