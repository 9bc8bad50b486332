"""The objective and its optimum. β = 0 and β = ∞ give the limits."""

import math

import torch

from course_lib.core.settings import check_beta
from course_lib.maths.distributions import OverResponses, Summed, expectation, kl


def objective(
    logp: OverResponses, ref_logp: OverResponses, reward: OverResponses, beta: float
) -> Summed:
    """J(π) = E[r] − β KL(π ‖ π_ref)"""
    return expectation(logp, reward) - _times_beta(kl(logp, ref_logp), check_beta(beta))


def optimal_logp(ref_logp: OverResponses, reward: OverResponses, beta: float) -> OverResponses:
    """log π*(y) = log π_ref(y) + r(y)/β − log Z"""
    return _log_weight_below_top(ref_logp, reward, check_beta(beta)).log_softmax(-1)


def log_partition(ref_logp: OverResponses, reward: OverResponses, beta: float) -> Summed:
    """log Z = log Σ π_ref(y) exp(r(y)/β)"""
    rest = _log_weight_below_top(ref_logp, reward, check_beta(beta)).logsumexp(-1)
    return over_beta(_top_reward(ref_logp, reward), beta) + rest


def _log_weight_below_top(
    ref_logp: OverResponses, reward: OverResponses, beta: float
) -> OverResponses:
    # Measured from the top reward, since adding a huge r/β would round log π_ref away.
    shortfall = reward - _top_reward(ref_logp, reward)[..., None]
    return torch.where(ref_logp == -math.inf, -math.inf, ref_logp + over_beta(shortfall, beta))


def _top_reward(ref_logp: OverResponses, reward: OverResponses) -> Summed:
    return torch.where(ref_logp == -math.inf, -math.inf, reward).amax(-1)


def over_beta(value: torch.Tensor, beta: float) -> torch.Tensor:
    """value / β, taking 0/0 as its limit 0."""
    return value / beta if beta > 0 else torch.where(value == 0, value, value * math.inf)


def _times_beta(nats: Summed, beta: float) -> Summed:
    """β · KL, taking 0 · ∞ as 0."""
    if beta == 0:
        return torch.zeros_like(nats)
    return beta * nats if beta < math.inf else torch.where(nats > 0, math.inf, 0.0)
