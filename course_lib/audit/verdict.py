"""From an end point and its noise to a verdict, in words."""

import math
import statistics
from dataclasses import dataclass

from course_lib.audit.metric import Metric
from course_lib.audit.report import Verdict
from course_lib.audit.solver import EndPoint
from course_lib.audit.stability import RADIUS
from course_lib.core.shapes import PerPrompt
from course_lib.maths import kl

TOLERANCE = 0.01  # as a gap: about 1% of β
TOO_NOISY = 0.03  # as a gap: noise above this cannot show that two policies are the same
SAME_NATS = 0.002  # at a tiny β the way is so long that a small gap can hide a large KL
CLEARLY = 4  # standard errors
NEVER_SAMPLED = 1e-7  # nats, as a share of π*'s distance from the reference
SATURATED = 30.0  # r/β beyond which exp(r/β) rounds the rest of a formula away


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    summary: str
    beta: float
    betas: PerPrompt
    error: float


def find(end: EndPoint, metric: Metric) -> Finding:
    target, logp = metric.target, end.logp
    betas, beta = metric.effective_betas(logp), metric.effective_betas(logp, shared=True)[0].item()
    distance, error = _distance(end, metric)
    off = (
        f"{distance:.3g} ± {error:.1g} nats from π*"
        if error > distance / 500
        else f"{distance:.3g} nats from π*"
    )
    reward = f"{target.measure_logp(logp).reward:.3g} where π* earns {target.reward.mean():.3g}"
    gap, noise = metric.gap(logp, target.logp), end.noise(metric)

    def found(verdict: Verdict, summary: str) -> Finding:
        return Finding(verdict, summary, beta, betas, error)

    is_unseen = distance < NEVER_SAMPLED * target.kl_to_reference.mean()
    if gap > TOLERANCE and metric.reward_range > SATURATED and is_unseen:
        return found(
            "inconclusive",
            "At so small a β, π* all but rules out the worse responses, and this loss differs from "
            "it only in how completely it does so. Audit it with a larger β.",
        )
    if end.collapsed:
        if math.isfinite(beta):
            beta, betas = 0.0, betas.where(~betas.isfinite(), 0.0)
        return found(
            "elsewhere",
            "It collapses: it pushes some responses down without limit, so it has no optimum. "
            f"Where a real run stops depends on its noise. This descent stopped {off}, and earned "
            f"{reward}.",
        )
    is_sharp = noise <= TOO_NOISY
    slack = SAME_NATS + (2 * noise) ** 2 * max(1.0, distance)
    if gap <= max(TOLERANCE, 2 * noise) and distance <= slack and is_sharp:
        within = max(gap + 2 * noise, RADIUS)
        return found(
            "target",
            f"It aims at π*: its expected gradient comes to rest there, to within {within:.1%} of "
            "the way from π_ref.",
        )
    if gap > CLEARLY * noise:
        nearest = metric.optimum(betas)
        stray, is_far = (
            metric.gap(logp, nearest),
            kl(logp, nearest).mean() > slack or betas.isinf().any(),
        )
        if stray <= max(TOLERANCE, 2 * noise, min(TOO_NOISY, gap / 5)) and is_sharp and not is_far:
            return found(
                "other-beta",
                f"It aims at the π* of {_which(beta, betas)}, not {target.beta:g}. That is {off}, "
                f"and earns {reward}.",
            )
        if stray > max(TOLERANCE, CLEARLY * noise) or (is_far and is_sharp):
            return found(
                "elsewhere",
                f"It settles {off}, at a policy that is the π* of no β. It earns {reward}. "
                f"{_nearest(beta)}",
            )
    which = "which other policy it aims at" if gap > CLEARLY * noise else "whether that is π*"
    return found(
        "inconclusive",
        f"The search ended {off}, but its noise is {noise:.0%} of the way from π_ref, which is too "
        f"much to tell {which}. Raise the effort, or use a smaller task or a larger β.",
    )


def _distance(end: EndPoint, metric: Metric) -> tuple[float, float]:
    mean, recent, *repeats = (
        metric.target.measure_logp(logp).kl_to_target
        for logp in (end.logp, end.recent_logp, *end.repeats)
    )
    spread = statistics.stdev(repeats) / math.sqrt(len(repeats)) if repeats[1:] else 0.0
    return mean, spread + abs(mean - recent)


def _which(beta: float, betas: PerPrompt) -> str:
    known = betas[betas.isfinite()]
    if known.max() < (1 + 3 * TOLERANCE) * known.min():
        return f"β = {beta:.3g}"
    return f"a β that differs by prompt, from {known.min():.3g} to {known.max():.3g}"


def _nearest(beta: float) -> str:
    if math.isinf(beta):
        return "That is no more than the reference earns."
    return f"The nearest π* is that of β = {beta:.3g}."
