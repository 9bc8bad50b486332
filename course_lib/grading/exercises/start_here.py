"""Exercises for chapter 00."""

from math import exp, log
from operator import truediv

from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, slips_of
from course_lib.grading.exercises.slips import beta_slips, same


def chances() -> list[Inputs]:
    pairs = [(0.5, 1.0), (0.2, 0.5), (0.02, 0.25), (0.7, 4.0), (0.9, 1.5)]
    return [{"p": p, "beta": beta} for p, beta in pairs]


def share_right(
    p: float,
    beta: float,
    *,
    exponent: Function = truediv,
    boost: Function = exp,
    prior: Function = same,
    wrong: Function = lambda p, beta: 1 - p,
    share: Function = lambda right, wrong: right / (right + wrong),
) -> float:
    return share(prior(p) * boost(exponent(1, beta)), wrong(prior(p), beta))


slip = slips_of(share_right)
EXERCISES = [
    Exercise(
        "chance_right",
        solution=share_right,
        cases=chances,
        hints=[
            "Treat all the right responses as one, with probability p and reward 1, and all the "
            "wrong ones as another, with probability 1 − p and reward 0.",
            "Each gets the weight probability × exp(reward / β). Remember that exp(0) is 1.",
            "The answer is the right one's weight, divided by the sum of both weights.",
        ],
        mistakes=[
            slip(
                "not-normalised",
                "That is the weight of the right responses, and it can exceed 1. Divide it by Z, "
                "the total weight of the right and the wrong ones.",
                share=lambda right, wrong: right,
            ),
            *beta_slips(slip),
            slip(
                "reference-left-out",
                "The answer does not depend on p. Each weight starts from π_ref's probability.",
                prior=lambda p: 0.5,
            ),
            slip(
                "wrong-responses-weigh-one",
                "In Z, the wrong responses weigh (1 − p) × exp(0), which is 1 − p and not 1.",
                wrong=lambda p, beta: 1,
            ),
            slip(
                "wrong-responses-rewarded",
                "The rewards differ by 2 here, as if a wrong response earned −1. It earns 0.",
                wrong=lambda p, beta: (1 - p) * exp(-1 / beta),
            ),
            slip(
                "reward-left-out",
                "That is p itself, as if there were no reward. Only the right ones are multiplied "
                "by exp(1/β).",
                boost=lambda x: 1,
            ),
            slip(
                "exp-left-out",
                "The weight is multiplied by r/β. It should be multiplied by exp(r/β).",
                boost=same,
            ),
            slip(
                "beta-outside-exp",
                "That uses exp(r)/β. The division belongs inside the exp.",
                exponent=lambda r, beta: r - log(beta),
            ),
            slip(
                "odds-not-chance",
                "Those are the odds: Z has only the wrong responses in it. It sums over the right "
                "ones too.",
                share=truediv,
            ),
            slip(
                "chance-of-wrong",
                "That is the probability that π* is wrong.",
                share=lambda right, wrong: wrong / (right + wrong),
            ),
            slip(
                "chances-swapped",
                "The right responses start from 1 − p, and the wrong ones from p.",
                prior=lambda p: 1 - p,
            ),
            Mistake(
                "z-without-reference",
                "Z adds up exp(r/β) alone. Each term must also have its probability under π_ref.",
                lambda p, beta: p * exp(1 / beta) / (exp(1 / beta) + 1),
            ),
            Mistake(
                "z-without-reference",
                "In Z, the right responses' weight lacks the factor p.",
                lambda p, beta: p * exp(1 / beta) / (exp(1 / beta) + 1 - p),
            ),
        ],
    )
]
