"""Rejection-sampling fine-tuning: draw exact samples of π*, then imitate them."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass

import torch

from course_lib import maths
from course_lib.core import Policy, Problem, Route, Update
from course_lib.core.problem import check_finite
from course_lib.core.settings import check_count, sized_by
from course_lib.core.shapes import PerSample
from course_lib.errors import InputError, Notice


@dataclass
class Rejection(Route):
    """Draw `proposals` for each prompt from the reference, once, and fine-tune on those kept.

    A step uses `batch_size` kept responses for each prompt, so all prompts weigh the same.
    """

    proposals: int = 100_000
    _: KW_ONLY
    batch_size: int = 128
    acceptance: Callable[[PerSample, float | PerSample, float], PerSample] = maths.acceptance

    def prepare(self, problem: Problem) -> None:
        check_count("batch_size", self.batch_size)
        check_count("proposals", self.proposals)
        with sized_by("proposals"):
            drawn = problem.reference.sample(problem.prompts, self.proposals)
        reward = problem.reward(drawn)
        keep = torch.rand_like(reward) < self.acceptance(
            reward, _bound(problem, reward), problem.beta
        )
        self.counts = keep.sum(-1, keepdim=True)
        if not self.counts.all():
            prompt = problem.prompts[int(self.counts.argmin())]
            raise InputError(
                f"rejection kept none of {self.proposals:,} proposals for {prompt!r}, so it has "
                "nothing to imitate. Raise proposals, or beta (β)."
            )
        # Each row starts with its kept responses, and `counts` says how many they are.
        kept_first = keep.argsort(dim=-1, descending=True, stable=True)
        self.kept = drawn.take(kept_first[:, : int(self.counts.max())])
        self._stats = {"acceptance_rate": keep.double().mean()}

    def step(self, policy: Policy, problem: Problem) -> Iterator[Update]:
        uniform = torch.rand(len(self.counts), self.batch_size, dtype=torch.float64)
        batch = self.kept.take((uniform * self.counts).long())
        yield Update(-policy.logp(batch).sum(-1).mean(), self._stats)


def _bound(problem: Problem, reward: PerSample) -> float | PerSample:
    bound = problem.reward.upper_bound
    check_finite(reward)
    if bound is None:
        message = "The reward states no upper bound, so rejection uses the best reward it drew."
        warnings.warn(f"{message} Its samples follow π* only approximately.", Notice, stacklevel=2)
        return reward.amax(-1, keepdim=True)
    if reward.max() > bound:
        raise InputError(f"A reward of {reward.max():g} is above the stated bound of {bound:g}.")
    return bound
