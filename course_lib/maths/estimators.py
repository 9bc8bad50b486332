"""One-sample estimates of KL(π ‖ π_ref), from ℓ = log π(y) − log π_ref(y) with y drawn from π.

The argument `drift` is ℓ, the log-ratio.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from course_lib.core.settings import check_choice
from course_lib.maths.distributions import OverResponses, Summed, expectation

Estimator = Callable[[Tensor], Tensor]
Use = Literal["reward", "loss", "weighted-loss"]


def k1(drift: Tensor) -> Tensor:
    """k1 = ℓ"""
    return drift


def k2(drift: Tensor) -> Tensor:
    """k2 = ℓ² / 2"""
    return drift.square() / 2


def k3(drift: Tensor, cap: float | None = None) -> Tensor:
    """k3 = exp(−ℓ) − 1 + ℓ, and at most `cap`."""
    # Limited before the exp: capping an overflow afterwards leaves a NaN gradient.
    drift = drift.clamp_min(-0.9 * math.log(torch.finfo(drift.dtype).max))
    value = torch.expm1(-drift) + drift
    return value if cap is None else value.clamp_max(cap)


class Moments(NamedTuple):
    mean: Summed
    variance: Summed
    share_negative: Summed


def estimator_moments(
    estimator: Estimator, logp: OverResponses, ref_logp: OverResponses
) -> Moments:
    """Exactly, for one sample from π."""
    values = estimator(logp - ref_logp)
    mean = expectation(logp, values)
    variance = expectation(logp, (values - mean[..., None]).square())
    return Moments(mean, variance, expectation(logp, (values < 0).to(logp.dtype)))


def kl_term(estimator: Estimator, use: Use, logp: Tensor, ref_logp: Tensor) -> Tensor:
    """The loss whose gradient a trainer gets from a sample, for each way of using the estimator.

    reward         k ∇log π: k is a fixed weight, like any reward
    loss           ∇k
    weighted-loss  ∇(ρ k), where the importance ratio ρ = π / π_old is 1 but has a gradient
    """
    check_choice("use", use, get_args(Use))
    value = estimator(logp - ref_logp)
    if use == "reward":
        return value.detach() * logp
    return value if use == "loss" else (logp - logp.detach()).exp() * value


def estimator_gradient(
    estimator: Estimator, use: Use, logp: OverResponses, ref_logp: OverResponses
) -> OverResponses:
    """The exact expected gradient of `kl_term`, with respect to π's logits."""
    possible = logp != -math.inf
    with torch.enable_grad():
        logits = logp.detach().requires_grad_()
        live, fixed = (torch.where(possible, x, 0.0) for x in (logits.log_softmax(-1), ref_logp))
        average = expectation(logp.detach(), kl_term(estimator, use, live, fixed))
        return torch.autograd.grad(average.sum(), logits)[0]
