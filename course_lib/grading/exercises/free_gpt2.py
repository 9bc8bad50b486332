"""Exercises for chapter 12: scoring free text as it was sampled."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from course_lib.grading.exercise import Exercise, Inputs, Mistake
from course_lib.grading.exercises.estimates import effective_samples, estimated_distance
from course_lib.grading.exercises.inputs import Draw, draws, floats, picked


def padded_rows() -> Iterator[Inputs]:
    for mask in ([1, 1], [0, 1], [1, 0], [0, 0, 1, 1], [0, 1, 1, 0]):
        yield {"mask": torch.tensor([mask])}
    for draw in draws(2, least=2):
        yield {"mask": draw.mask().flip(-1).long()}


def columns(mask: Tensor) -> Tensor:
    return torch.arange(mask.shape[-1]).expand_as(mask)


COUNTS_THE_PADS = (
    "The positions count the pads, as a plain forward pass does. GPT-2 then reads a short prompt "
    "as if it stood further on, and its log-probabilities depend on the rest of the batch."
)

position_ids = Exercise(
    "position_ids",
    solution=lambda mask: (mask.cumsum(-1) - 1) * mask,
    cases=padded_rows,
    hints=[
        "A real token's position is the number of real tokens before it.",
        "`cumsum` counts them, but includes the token itself.",
    ],
    mistakes=[
        Mistake("left-pad-no-position-ids", COUNTS_THE_PADS, columns),
        Mistake("left-pad-no-position-ids", COUNTS_THE_PADS, lambda mask: columns(mask) * mask),
        *(
            Mistake("off-by-one", "The first real token gets position 1. It should be 0.", version)
            for version in (lambda mask: mask.cumsum(-1), lambda mask: mask.cumsum(-1) * mask)
        ),
        Mistake(
            "padding-not-zero",
            "The pads on the left get −1, which is no row of GPT-2's table of positions.",
            lambda mask: mask.cumsum(-1) - 1,
        ),
        Mistake(
            "padding-not-zero",
            "That would work on a real model. Here the pads on the right should get 0 too.",
            lambda mask: (mask.cumsum(-1) - 1).clamp_min(0),
        ),
        Mistake(
            "wrong-axis",
            "The count runs down the batch. It should run along each row.",
            lambda mask: (mask.cumsum(0) - 1) * mask,
        ),
    ],
)


def stops_so_far(tokens: Tensor, stops: Tensor) -> Tensor:
    return torch.isin(tokens, stops).cumsum(-1)


def through_first_stop(tokens: Tensor, stops: Tensor) -> Tensor:
    return stops_so_far(tokens, stops) == torch.isin(tokens, stops)


def generated() -> Iterator[Inputs]:
    for row, ends, pad in [
        ([5, 7], [0], 0),
        ([0, 0], [0], 0),
        ([5, 7, 0, 0], [0], 0),
        ([5, 3, 0, 0], [0, 3], 0),
        ([0, 3, 9, 9], [9, 3], 9),
    ]:
        yield {"tokens": torch.tensor([row]), "stops": torch.tensor(ends), "pad": pad}
    for draw in draws(2, least=2):
        tokens, stops = draw.integers(0, 6), torch.tensor([5, 2])
        yield {
            "tokens": tokens.where(through_first_stop(tokens, stops), 5),
            "stops": stops,
            "pad": 5,
        }


chosen_mask = Exercise(
    "chosen_mask",
    solution=lambda tokens, stops, pad: through_first_stop(tokens, stops),
    cases=generated,
    hints=[
        "A token was chosen if no stop token comes before it.",
        "`torch.isin(tokens, stops)` marks the stop tokens, and `cumsum` counts them.",
        "That count includes the token itself. Do you need `pad` at all?",
    ],
    mistakes=[
        Mistake(
            "pad-equals-eos-drops-eos",
            "Comparing with `pad` also removes the real end token, when the two are the same. "
            "The policy then gets no gradient for stopping.",
            lambda tokens, stops, pad: tokens != pad,
        ),
        Mistake(
            "stop-token-dropped",
            "The first stop token was a choice too. Only what follows it is padding.",
            lambda tokens, stops, pad: stops_so_far(tokens, stops) == 0,
        ),
        Mistake(
            "first-pad-kept",
            "The first `pad` counts as real even after another stop token has ended the response.",
            lambda tokens, stops, pad: through_first_stop(tokens, torch.tensor([pad])),
        ),
        Mistake(
            "unfinished-response-lost",
            "A response that was cut off has no stop token, and all its tokens were chosen. "
            "`argmax` gives 0 when it finds nothing.",
            lambda tokens, stops, pad: (
                columns(tokens) <= torch.isin(tokens, stops).long().argmax(-1, keepdim=True)
            ),
        ),
    ],
)


def top_only(logits: Tensor, top_k: int, ties_in: bool = True) -> Tensor:
    lowest = logits.topk(top_k).values[..., -1:]
    return logits.where(logits >= lowest if ties_in else logits > lowest, -torch.inf)


def as_sampled(logits: Tensor, tokens: Tensor, temperature: float, top_k: int) -> Tensor:
    return picked(top_only(logits / temperature, top_k).log_softmax(-1), tokens)


def sampled_tokens() -> Iterator[Inputs]:
    for token, temperature, top_k in [(0, 1.0, 3), (0, 0.5, 3), (1, 1.0, 2), (2, 0.1, 3)]:
        chosen = {"logits": floats([[2, 1, 0]]), "tokens": torch.tensor([token])}
        yield chosen | {"temperature": temperature, "top_k": top_k}
    for seed, shape in enumerate([(2, 4), (3, 6), (5, 7)]):
        draw = Draw(shape, seed)
        logits, top_k = draw.normal().argsort(-1).double() / 2, shape[1] - 2
        tokens = picked(logits.topk(top_k).indices, draw.integers(0, top_k)[:, 0])
        yield {
            "logits": logits,
            "tokens": tokens,
            "temperature": draw.choice(0.7, 1.5),
            "top_k": top_k,
        }


sampler_logp = Exercise(
    "sampler_logp",
    solution=as_sampled,
    cases=sampled_tokens,
    gradient=["logits"],
    hints=[
        "Do to the logits just what the sampler did, and only then take the log-softmax.",
        "`logits.topk(top_k).values[:, -1:]` is the lowest logit that survives in each row.",
        "Put −∞ in place of everything below it.",
    ],
    mistakes=[
        Mistake(
            "temperature-not-in-scoring",
            "The tokens were drawn at a temperature, but are scored without it. The gradient and "
            "the KL then belong to a policy that did not write them.",
            lambda logits, tokens, temperature, top_k: as_sampled(logits, tokens, 1.0, top_k),
        ),
        Mistake(
            "truncated-sampling-full-scoring",
            "The tokens were drawn from the top k, but are scored under the whole softmax. Each "
            "looks less likely than it was, and the estimated KL can even turn negative.",
            lambda z, tokens, temperature, top_k: as_sampled(z, tokens, temperature, z.shape[-1]),
        ),
        Mistake(
            "sampler-ignored",
            "This is the model's own softmax. Neither the temperature nor top-k is applied.",
            lambda z, tokens, temperature, top_k: as_sampled(z, tokens, 1.0, z.shape[-1]),
        ),
        Mistake(
            "temperature-multiplies",
            "The logits are divided by the temperature. A low one sharpens them.",
            lambda z, tokens, temperature, top_k: as_sampled(z, tokens, 1 / temperature, top_k),
        ),
        Mistake(
            "temperature-after-softmax",
            "The log-probabilities are divided by the temperature, and no longer add up to 1.",
            lambda z, tokens, temperature, top_k: as_sampled(z, tokens, 1.0, top_k) / temperature,
        ),
        Mistake(
            "off-by-one",
            "Only k − 1 tokens survive. The k-th largest is among the top k.",
            lambda z, y, temperature, k: picked(
                top_only(z / temperature, k, False).log_softmax(-1), y
            ),
        ),
        Mistake(
            "zero-logit-not-ruled-out",
            "A logit of 0 is a weight of 1. The logit that rules a token out is −∞.",
            lambda z, y, temperature, k: picked(
                top_only(z / temperature, k).nan_to_num(neginf=0).log_softmax(-1), y
            ),
        ),
    ],
)


def scored_by(model: nn.Module, hidden: Tensor, tokens: Tensor) -> Tensor:
    return picked(model(hidden).log_softmax(-1), tokens)


def models_with_dropout() -> Iterator[Inputs]:
    for seed, (rows, features, words) in enumerate([(1, 2, 2), (2, 3, 4), (5, 4, 3)]):
        head = nn.utils.skip_init(nn.Linear, features, words, bias=False, dtype=torch.float64)
        head.weight.data, draw = Draw((words, features), seed).normal(), Draw((rows,), seed + 9)
        model = nn.Sequential(nn.Dropout(0.5), head)
        yield {"model": model, "hidden": draw.normal(features), "tokens": draw.integers(0, words)}


steady_logp = Exercise(
    "steady_logp",
    solution=lambda model, hidden, tokens: scored_by(model.eval(), hidden, tokens),
    planted=torch.no_grad()(scored_by),
    cases=models_with_dropout,
    gradient=["hidden"],
    hints=[
        "There are two things wrong. What does `torch.no_grad()` turn off, and what does it not?",
        "Dropout is governed by the model's mode.",
    ],
    mistakes=[
        Mistake(
            "dropout-moves-ratio",
            "The gradient is back, but dropout is still on. The same weights give a different "
            "answer each time, so the ratio is not 1 even before the first update.",
            scored_by,
        ),
    ],
)

EXERCISES = [
    position_ids,
    chosen_mask,
    sampler_logp,
    steady_logp,
    effective_samples,
    estimated_distance,
]
