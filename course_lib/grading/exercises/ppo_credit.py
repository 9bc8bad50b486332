"""Exercises for chapter 06: from a response's reward to each token's advantage."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from course_lib.core import Route, World
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug
from course_lib.grading.exercises.inputs import draws, floats, real
from course_lib.grading.exercises.plugs import Sampled, as_loss
from course_lib.grading.trial import group_in
from course_lib.maths import leave_one_out, mean_over_tokens
from course_lib.routes import PPO

PPO_RATE = 0.6  # it updates twice a step


def following(values: Tensor) -> Tensor:
    return pad(values[..., 1:], (0, 1))


def last_real(mask: Tensor) -> Tensor:
    return (mask - following(mask)).clamp_min(0)


def paid_at(where: Function, fine: Function = real) -> Function:
    return lambda reward, drift, mask, beta: (
        reward[..., None] * where(mask) - beta * fine(drift, mask)
    )


def column(mask: Tensor, index: Tensor | int) -> Tensor:
    return (torch.arange(mask.shape[-1]) == index).to(mask.dtype).expand_as(mask)


def whole_rows() -> Iterator[Inputs]:
    for mask in ([1, 1], [1, 0], [0, 1], [0, 1, 1, 0]):
        drift = floats([[[0.2, -0.4, 0.6, 0.8][: len(mask)]]])
        yield {"reward": floats([[1]]), "drift": drift, "mask": floats([[mask]]), "beta": 0.5}
    for draw in draws(3, least=2):
        ends = draw.mask()
        prompt = torch.minimum(draw.mask(), following(ends)) * draw.integers(0, 2)[..., :1]
        yield {
            "reward": draw.per_row(),
            "drift": draw.normal(),
            "mask": ends - prompt,
            "beta": draw.choice(0.1, 2.0),
        }


def with_token_rewards(answer: Function, world: World, _: float) -> Route:
    def token_rewards(reward: Tensor, drift: Tensor, mask: Tensor, beta: float) -> Tensor:
        return answer(reward, pad(drift, (2, 0)), pad(mask, (2, 0)), beta)[..., 2:]

    return PPO(group_in(world), epochs=2, token_rewards=token_rewards)


per_token_rewards = Exercise(
    "per_token_rewards",
    solution=paid_at(last_real),
    cases=whole_rows,
    plug=Plug(with_token_rewards, PPO_RATE),
    hints=[
        "The fine is easy: −β × drift, under the mask. The work is in finding the last real token.",
        "It is the one that is real while the next is not.",
        "Or count: it is the real token at which `mask.cumsum(-1)` reaches the row's total.",
    ],
    mistakes=[
        Mistake(
            "reward-in-last-column",
            "The reward goes to the last column, which is padding for all but the longest "
            "response. The others lose their reward.",
            paid_at(lambda mask: column(mask, mask.shape[-1] - 1)),
        ),
        Mistake(
            "reward-in-last-column",
            "The reward goes to the last column, and is masked away wherever that is padding.",
            paid_at(lambda mask: column(mask, mask.shape[-1] - 1) * mask),
        ),
        Mistake(
            "length-used-as-position",
            "The last token is at length − 1 only if the response starts in column 0. Here the "
            "prompt comes first.",
            paid_at(lambda mask: column(mask, mask.sum(-1, keepdim=True) - 1)),
        ),
        Mistake(
            "reward-taken-from-prompt",
            "The mask less its next column is also −1 where the response begins, so the prompt's "
            "last token is charged the reward.",
            paid_at(lambda mask: mask - following(mask)),
        ),
        Mistake(
            "reward-on-every-token",
            "Every token gets the reward, so the return counts it many times, and a long "
            "response earns more than a short one.",
            paid_at(lambda mask: mask),
        ),
        Mistake(
            "kl-sign",
            "The drift is added, so the policy is paid for leaving the reference.",
            paid_at(last_real, lambda drift, mask: -real(drift, mask)),
        ),
        Mistake(
            "padding-counted",
            "The prompt and the padding are fined too, although the policy did not choose them.",
            paid_at(last_real, lambda drift, mask: drift),
        ),
        Mistake(
            "reward-on-padding",
            "The running count stays at its total over the padding, which gets the reward too. "
            "Mask the result.",
            paid_at(lambda mask: mask.cumsum(-1) == mask.sum(-1, keepdim=True)),
        ),
        Mistake(
            "last-fine-lost",
            "The reward replaces the last token's fine. It should be added to it.",
            paid_at(last_real, lambda drift, mask: real(drift, mask - last_real(mask))),
        ),
        Mistake(
            "roll-wraps-round",
            "`roll` brings the first column round to the end, so a response that fills its row "
            "has no last token.",
            paid_at(lambda mask: mask * (1 - mask.roll(-1, -1))),
        ),
    ],
)


def summed_backwards(terms: Tensor, decay: float) -> Tensor:
    sums, running = [], torch.zeros_like(terms[..., 0])
    for term in reversed(terms.unbind(-1)):
        running = term + decay * running
        sums.append(running)
    return torch.stack(sums[::-1], -1)


def surprise(rewards: Tensor, values: Tensor, gamma: float) -> Tensor:
    return rewards + gamma * following(values) - values


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    return summed_backwards(surprise(rewards, real(values, mask), gamma), gamma * lam)


def episodes() -> Iterator[Inputs]:
    for rewards, values, marks, gamma, lam in [
        ([1], [0.4], [1], 1.0, 0.95),
        ([0, 1], [0.2, 0.5], [1, 1], 0.5, 0.8),
        ([0, 0, 1], [0.2, 0.4, 0.6], [1, 1, 1], 1.0, 1.0),
        ([0, 1, 0], [0.5, 0.5, 2], [1, 1, 0], 1.0, 0.95),
        ([0, 0, 1], [0.2, 0.4, 0.6], [1, 1, 1], 0.9, 0.0),
    ]:
        rows = {"rewards": rewards, "values": values, "mask": marks}
        yield {name: floats([[row]]) for name, row in rows.items()} | {"gamma": gamma, "lam": lam}
    for draw in draws(3, least=2):
        mask = draw.mask()
        drawn = {"rewards": real(draw.normal(), mask), "values": draw.normal(), "mask": mask}
        yield drawn | {"gamma": draw.choice(0.6, 0.9), "lam": draw.choice(0.5, 0.95)}


def with_gae(answer: Function, world: World, _: float) -> Route:
    def advantage(rewards: Tensor, values: Tensor, mask: Tensor, lam: float) -> Tensor:
        return answer(rewards, values + 2 * (1 - mask), mask, 1.0, lam)  # as a network might

    return PPO(group_in(world), epochs=2, lam=0.8, advantage=advantage)


PAST_THE_END = (
    "The critic's outputs on the padding get into the real tokens' advantages. After the last "
    "token the value is 0, so mask the values before the recursion, and not only its result."
)

discounted_gae = Exercise(
    "discounted_gae",
    solution=gae,
    cases=episodes,
    plug=Plug(with_gae, PPO_RATE),
    hints=[
        "Work backwards from the last column, carrying the next value and the next advantage.",
        "γ appears twice: on the next value inside δ, and beside λ on the next advantage.",
        "Set the values on the padding to 0 before you start. Then δ is 0 there too.",
    ],
    mistakes=[
        Mistake(
            "gae-bootstraps-past-eos",
            PAST_THE_END,
            lambda r, v, mask, g, lam: real(gae(r, v, torch.ones_like(mask), g, lam), mask),
        ),
        Mistake(
            "gae-bootstraps-past-eos",
            PAST_THE_END,
            lambda r, v, mask, g, lam: gae(r, v, torch.ones_like(mask), g, lam),
        ),
        Mistake(
            "gae-bootstraps-past-eos",
            f"The last real token takes the padding's value as its next. {PAST_THE_END}",
            lambda r, v, mask, g, lam: summed_backwards(real(surprise(r, v, g), mask), g * lam),
        ),
        Mistake(
            "reward-instead-of-return",
            "This compares the value with the token's own reward. A value predicts all the "
            "rewards still to come, so early tokens never hear of the final reward.",
            lambda r, v, mask, g, lam: real(r - v, mask),
        ),
        Mistake(
            "later-surprises-left-out",
            "These are the surprises δ alone, as if λ were always 0.",
            lambda r, v, mask, g, lam: gae(r, v, mask, g, 0.0),
        ),
        Mistake(
            "discount-left-out",
            "γ is not used.",
            lambda r, v, mask, g, lam: gae(r, v, mask, 1.0, lam),
        ),
        Mistake(
            "discount-used-once",
            "γ is in δ, but the next advantage must be multiplied by γλ and not by λ alone.",
            lambda r, v, mask, g, lam: gae(r, v, mask, g, lam / g),
        ),
        Mistake(
            "discount-used-once",
            "γ is beside λ, but the next value in δ must be discounted too.",
            lambda r, v, mask, g, lam: gae(r, v, mask, 1.0, g * lam),
        ),
        Mistake(
            "recursion-runs-forwards",
            "Each token collects the surprises before it. It can only affect those after it.",
            lambda r, v, mask, g, lam: real(
                summed_backwards(surprise(r, real(v, mask), g).flip(-1), g * lam).flip(-1), mask
            ),
        ),
        Mistake(
            "returns-not-advantages",
            "These are advantage + value, which is what the critic is fitted to.",
            lambda r, v, mask, g, lam: gae(r, v, mask, g, lam) + real(v, mask),
        ),
        Mistake(
            "gae-bootstraps-past-eos",
            "The next value is masked by this token's mask, where it needs the next token's. So "
            "the last real token still reads the critic's output on the padding.",
            lambda r, v, mask, g, lam: (
                summed_backwards(r + g * following(v) * mask - v, g * lam) * mask
            ),
        ),
    ],
)


def whitened(
    values: Tensor, mask: Tensor, power: float = 0.5, spare: int = 0, tiny: float = 1e-6
) -> Tensor:
    centred = real(values - mean_over_tokens(values, mask), mask)
    return centred / ((centred.square().sum() / (mask.sum() - spare)) ** power + tiny)


def row_by_row(values: Tensor, mask: Tensor) -> Tensor:
    rows = map(whitened, values.flatten(0, 1), mask.flatten(0, 1))
    return torch.stack(list(rows)).view_as(values)


def spread_over_padding(values: Tensor, mask: Tensor) -> Tensor:
    centred = values - mean_over_tokens(values, mask)
    return real(centred, mask) / ((centred.square().sum() / mask.sum()).sqrt() + 1e-6)


def padded_advantages() -> Iterator[Inputs]:
    for values, mask in [
        ([1, 5], [1, 1]),
        ([2, 2], [1, 1]),
        ([1, 5, 9], [1, 1, 0]),
        ([0, 0.00002, 0], [1, 1, 0]),
    ]:
        yield {"advantage": floats([[values]]), "mask": floats([[mask]])}
    for draw in draws(3, least=2):
        yield {"advantage": 3 * draw.normal(), "mask": draw.mask()}


def with_whitening(answer: Function, sampled: Sampled) -> Tensor:
    mask = sampled.batch.mask
    advantage = answer(leave_one_out(sampled.shaped)[..., None] * mask, mask)
    return -(advantage * sampled.logp).sum(-1).mean()


PADDING_IN_MOMENTS = (
    "The padding is in the mean or the std, so an advantage depends on how much padding its "
    "batch happens to have."
)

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
        Mistake(
            "padding-counted",
            PADDING_IN_MOMENTS,
            lambda x, mask: real(whitened(x, torch.ones_like(mask)), mask),
        ),
        Mistake(
            "padding-counted",
            f"Zeros still count in a plain mean. {PADDING_IN_MOMENTS}",
            lambda x, mask: real(whitened(real(x, mask), torch.ones_like(mask)), mask),
        ),
        Mistake("padding-counted", PADDING_IN_MOMENTS, spread_over_padding),
        Mistake(
            "whitened-per-response",
            "Each response is centred on its own, which erases the difference between a good "
            "response and a bad one. Use one mean and one std for the whole batch.",
            row_by_row,
        ),
        Mistake("variance-not-std", "The square root is missing.", partial(whitened, power=1)),
        Mistake(
            "sample-std",
            "This std divides by n − 1, as `torch.std` does unless told otherwise. Many "
            "libraries do, but here it should divide by n.",
            partial(whitened, spare=1),
        ),
        Mistake(
            "epsilon-differs",
            "Right, except where the std is tiny. Add 1e-6 to the std, after the square root.",
            partial(whitened, tiny=1e-8),
            numerical=True,
        ),
        Mistake(
            "zero-over-zero",
            "When all the advantages are equal the std is 0. Add 1e-6 to it.",
            partial(whitened, tiny=0),
            numerical=True,
        ),
        Mistake(
            "padding-not-zero",
            "The real tokens are right, but the padding is no longer 0. Mask the result.",
            lambda x, mask: (
                (x - mean_over_tokens(x, mask)) / (x[mask > 0].std(correction=0) + 1e-6)
            ),
        ),
        Mistake(
            "padding-counted",
            "Subtracting the mean moved the padding away from 0, and it got into the variance. "
            "Mask again before you square.",
            lambda x, mask: spread_over_padding(real(x, mask), mask),
        ),
    ],
)

EXERCISES = [per_token_rewards, discounted_gae, masked_whiten]
