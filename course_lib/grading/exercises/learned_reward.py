"""Exercises for chapter 03."""

from collections.abc import Iterator
from math import log

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from course_lib.grading.exercise import Exercise, Inputs, Mistake
from course_lib.grading.exercises.inputs import draws, floats, floats32
from course_lib.grading.exercises.plugs import as_preference_loss

LOG_OF_SIGMOID = (
    "Right on paper, but on a pair with a huge margin the sigmoid rounds to 0 or 1 before the log "
    "sees it. One such pair ruins the whole batch's gradient. `logsigmoid` does both at once."
)
KINK_AT_ZERO = (
    "The value is right, but `abs` and `clamp` have a kink at 0, where autograd picks the wrong "
    "slope. Every run starts with margins of 0. Use `logsigmoid`."
)


def kinked_logsigmoid(x: Tensor) -> Tensor:
    return -(-x).relu() - (-x.abs()).exp().log1p()


win_chance = Exercise(
    "win_chance",
    solution=lambda: 12 / 13,
    tolerance=0.005,
    hints=[
        "Turn each chance into a difference of rewards, by undoing the sigmoid.",
        "σ(d) = p means that d = log(p / (1 − p)), the log of the odds.",
        "r(A) − r(C) is the sum of the two differences. Put that back through the sigmoid.",
    ],
    mistakes=[
        Mistake(
            "chances-multiplied",
            "That would make A do worse against C than against the stronger B. It is the "
            "differences of rewards that combine, and not the chances.",
            lambda: 0.75 * 0.8,
        ),
        Mistake(
            "odds-added",
            "Differences of rewards add. They are logs of odds, so the odds multiply.",
            lambda: 7 / 8,
        ),
        Mistake("odds-not-chance", "Those are the odds. Turn them into a chance.", lambda: 12),
        Mistake(
            "lead-not-chance",
            "That is A's lead in reward. Put it through the sigmoid.",
            lambda: log(12),
        ),
    ],
)


def leads(scores: Tensor, offset: int = 1) -> Tensor:
    better, worse = torch.triu_indices(scores.shape[-1], scores.shape[-1], offset)
    return scores[:, better] - scores[:, worse]


def rankings() -> Iterator[Inputs]:
    for scores in ([[1, 0]], [[0, 2, 1]], [[1, 1, 1]], [[2, 0, 1, -1]]):
        yield {"scores": floats(scores)}
    yield {"scores": floats32([[-110, 0]])}
    for draw in draws(2, least=2):
        yield {"scores": draw.normal()}


ranking_loss = Exercise(
    "ranking_loss",
    solution=lambda scores: -logsigmoid(leads(scores)).mean(-1),
    cases=rankings,
    gradient=["scores"],
    plug=as_preference_loss(lambda f, *sides: f(torch.stack(sides, -1).flatten(0, 1))),
    hints=[
        "A ranking of three holds the pairs (0, 1), (0, 2) and (1, 2). The earlier one is chosen.",
        "`scores[:, :, None] - scores[:, None, :]` holds every difference, in a square. You want "
        "those above its diagonal.",
        "`torch.triu_indices(K, K, offset=1)` lists them. Two loops would do as well.",
    ],
    mistakes=[
        Mistake(
            "chosen-and-rejected-swapped",
            "This trains the model to prefer the worse response. The better one comes first.",
            lambda scores: -logsigmoid(-leads(scores)).mean(-1),
        ),
        Mistake(
            "pairs-summed",
            "That is the sum over the pairs, so a ranking of 9 would weigh 36 times as much as "
            "one of 2. Take the mean.",
            lambda scores: -logsigmoid(leads(scores)).sum(-1),
        ),
        Mistake(
            "neighbours-only",
            "Only neighbours in the ranking are compared. The first also beat the third.",
            lambda scores: -logsigmoid(-scores.diff(dim=-1)).mean(-1),
        ),
        Mistake(
            "compared-with-itself",
            "Each response is also paired with itself. Leave out the diagonal.",
            lambda scores: -logsigmoid(leads(scores, offset=0)).mean(-1),
        ),
        Mistake(
            "mean-over-whole-square",
            "The mean counts all K² places in the square, and only K(K − 1)/2 of them are pairs.",
            lambda scores: -logsigmoid(leads(scores)).sum(-1) / scores.shape[-1] ** 2,
        ),
        Mistake(
            "log-left-out",
            "This uses the chance of the choice, and not its log. It then has almost no gradient "
            "on the pairs that it gets most wrong.",
            lambda scores: -leads(scores).sigmoid().mean(-1),
        ),
        Mistake(
            "log-of-sigmoid-overflow",
            LOG_OF_SIGMOID,
            lambda scores: -leads(scores).sigmoid().log().mean(-1),
            numerical=True,
        ),
        Mistake(
            "kink-at-zero",
            KINK_AT_ZERO,
            lambda scores: -kinked_logsigmoid(leads(scores)).mean(-1),
            numerical=True,
        ),
        Mistake(
            "compared-with-itself",
            "The diagonal's terms are in the sum. `triu` keeps it unless you pass 1.",
            lambda scores: -logsigmoid(leads(scores, offset=0)).sum(-1) / leads(scores).shape[-1],
        ),
    ],
)


def scored_pairs() -> Iterator[Inputs]:
    for chosen, rejected, margin in [([1], [0], [0.5]), ([2, 0], [0, 1], [1, 0])]:
        columns = {"chosen": floats(chosen)[:, None], "rejected": floats(rejected)[:, None]}
        yield columns | {"margin": floats(margin)}
    for draw in draws(2):
        columns = {name: draw.normal().reshape(-1, 1) for name in ("chosen", "rejected")}
        yield columns | {"margin": draw.normal().abs().flatten()}


STILL_BROADCAST = (
    "A (pair, 1) tensor still meets a (pair) one, and together they make a (pair, pair) square. "
    "All three need the same shape."
)

margin_loss = Exercise(
    "margin_loss",
    solution=lambda c, r, margin: -logsigmoid((c - r)[:, 0] - margin).mean(),
    planted=lambda c, r, margin: -logsigmoid(c - r - margin).mean(),
    cases=scored_pairs,
    gradient=["chosen", "rejected"],
    hints=[
        "It is right for one pair. What changes with two?",
        "Print the shape of the tensor that goes into `logsigmoid`.",
        "Broadcasting lines shapes up from the right, so (pair, 1) with (pair) gives (pair, pair).",
    ],
    mistakes=[
        Mistake(
            "silent-broadcast",
            STILL_BROADCAST,
            lambda c, r, margin: -logsigmoid(c[:, 0] - r - margin).mean(),
        ),
        Mistake(
            "silent-broadcast",
            STILL_BROADCAST,
            lambda c, r, margin: -logsigmoid(c - r[:, 0] - margin).mean(),
        ),
        Mistake(
            "margin-added",
            "The sign of the margin was right. The chosen response must lead by more than it.",
            lambda c, r, margin: -logsigmoid((c - r)[:, 0] + margin).mean(),
        ),
        Mistake(
            "margin-left-out",
            "The margin is no longer used.",
            lambda c, r, margin: -logsigmoid(c - r).mean(),
        ),
    ],
)

EXERCISES = [win_chance, ranking_loss, margin_loss]
