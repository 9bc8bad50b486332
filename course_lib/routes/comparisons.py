"""Simulated preferences, for DPO and for reward models."""

from collections.abc import Sequence

import torch
from torch import Tensor

from course_lib.core import Batch, Comparisons, Policy, Reward
from course_lib.core.problem import check_finite
from course_lib.core.settings import check_between, check_count, sized_by
from course_lib.hardware.memory import explaining_memory
from course_lib.maths.optimum import over_beta


@explaining_memory("pairs")
@torch.no_grad()
def compare(
    policy: Policy, prompts: Sequence[str], reward: Reward, pairs: int, *, noise: float = 1.0
) -> Comparisons:
    """`pairs` for each prompt. One wins with chance σ((its reward − the other's) / noise)."""
    check_between("noise", noise, 0, torch.inf)
    with sized_by("pairs", responses_each=2):
        pool = policy.sample(prompts, 2 * check_count("pairs", pairs))

    def winners_first(part: Batch) -> Tensor:
        first, second = reward(part).chunk(2, dim=-1)
        check_finite(first - second)
        second_wins = torch.rand_like(first) < over_beta(second - first, noise).sigmoid()
        winners = torch.arange(pairs) + pairs * second_wins
        return torch.cat([winners, (winners + pairs) % (2 * pairs)], dim=-1)

    pool = pool.reordered(winners_first) if reward.is_pointwise else pool.take(winners_first(pool))
    return Comparisons(pool.take(slice(pairs)), pool.take(slice(pairs, None)))
