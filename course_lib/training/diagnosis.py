"""Why a loss or its gradient stopped being a number."""

import math
from collections.abc import Mapping

from torch import Tensor

_LOWEST_LOGP = -80.0  # about where exp(−logp) overflows float32


def likely_cause(latest: Mapping[str, Tensor], loss: Tensor) -> str:
    """`latest` holds the last answers of the "reward" and the "policy"."""
    reward, logp = latest.get("reward"), latest.get("policy")
    if reward is not None and not reward.isfinite().all():
        return "the reward function returned NaN or infinity for a response."
    if logp is not None:
        if logp.isnan().any() or (logp[logp != -math.inf] < _LOWEST_LOGP).any():
            return "the policy's weights have blown up. Lower the learning rate."
        if logp.isinf().any():
            return "the batch holds a response of probability 0, whose log-probability is −∞."
    if loss.isfinite():
        return (
            "the loss is finite but its gradient is not. Look for a square root or a log of 0, or "
            "an overflow that a later clamp or `where` hides."
        )
    return (
        "the rewards and log-probabilities were finite, so look at the route's own arithmetic: a "
        "division by a spread of 0 (equal rewards in a group), a log of 0, or an exp that "
        "overflows."
    )
