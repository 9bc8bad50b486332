"""Choosing β by the reward and KL that it gives, since its effect depends on the reward's scale."""

import math
from dataclasses import dataclass

from course_lib.core import World
from course_lib.core.settings import check_positive
from course_lib.errors import InputError, notify
from course_lib.exact.estimate import EstimatedTarget
from course_lib.exact.target import Target
from course_lib.maths import expectation

MULTIPLES = (8, 4, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)  # of the reward's spread


@dataclass(frozen=True)
class Bargain:
    """The reward and KL of π* at one β, over all prompts. `warning` is as in `Estimate`."""

    beta: float
    kl_to_reference: float
    reward: float
    warning: str = ""


def bargain(source: World | EstimatedTarget, beta: float) -> Bargain:
    target = source.at(beta) if isinstance(source, EstimatedTarget) else Target(source, beta)
    warning = getattr(target, "warning", "") if beta < math.inf else ""
    return Bargain(beta, target.kl_to_reference.mean().item(), target.reward.mean().item(), warning)


def reward_spread(source: World | EstimatedTarget) -> float:
    """The reward's standard deviation under π_ref, within a prompt."""
    if isinstance(source, EstimatedTarget):
        variance, size = source.rewards.var(-1), source.rewards.abs().max()
    else:
        start = Target(source, math.inf)
        rows = start.world.enumeration.rows
        deviation = start.flat_rewards - start.reward[rows.row]
        variance = rows.reduce(expectation, start.flat_ref_logp, deviation.square())
        size = start.reward.abs().max()
    if variance.mean().sqrt() <= 1e-12 * size:
        raise InputError(
            "Each prompt's responses from the reference all earn the same reward, so no β changes "
            "anything."
        )
    return variance.mean().sqrt().item()


def beta_choices(source: World | EstimatedTarget) -> list[Bargain]:
    """The reference, and then β from 8 times the reward's spread down to a sixteenth of it.

    On free text, give an `EstimatedTarget` of any β in place of the world.
    """
    spread = reward_spread(source)
    return [
        bargain(source, beta)
        for beta in (math.inf, *(float(f"{spread * m:.2g}") for m in MULTIPLES))
    ]


def beta_for_kl(source: World | EstimatedTarget, nats: float) -> float:
    """The β whose π* is this far from the reference, on average over the prompts."""
    check_positive("nats", nats)
    low, high = (math.log(reward_spread(source)) + reach for reach in (-30, 30))
    most = bargain(source, math.exp(low)).kl_to_reference
    if most <= nats:
        which = "that these samples can show" if isinstance(source, EstimatedTarget) else "here"
        raise InputError(
            f"No π* {which} is {nats:g} nats from the reference. The furthest is {most:.3g}."
        )
    for _ in range(50):
        middle = (low + high) / 2
        too_far = bargain(source, math.exp(middle)).kl_to_reference > nats
        low, high = (middle, high) if too_far else (low, middle)
    found = bargain(source, math.exp(high))
    if found.warning:
        notify(f"β = {found.beta:.3g} is unsure: {found.warning}")
    return found.beta
