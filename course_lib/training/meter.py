"""Counts a route's samples and reward calls, by wrapping its policy and its reward."""

from collections.abc import Sequence

from torch import Tensor

from course_lib.core import Batch, Policy, Reward
from course_lib.core.shapes import PerSample, PerToken


class Meter:
    """Also keeps the latest answers, from which a NaN is traced to its source."""

    def __init__(self) -> None:
        self.samples = 0
        self.reward_calls = 0
        self.latest: dict[str, Tensor] = {}

    def policy(self, policy: Policy, is_trained: bool = False) -> Policy:
        return _MeteredPolicy(policy, is_trained, self)

    def reward(self, reward: Reward) -> Reward:
        def score(batch: Batch) -> PerSample:
            self.reward_calls += len(batch.prompts) * batch.group
            scores = self.latest["reward"] = reward(batch)
            return scores

        return Reward(score, reward.upper_bound, is_pointwise=reward.is_pointwise)


class _MeteredPolicy:
    def __init__(self, policy: Policy, is_trained: bool, meter: Meter) -> None:
        self._policy, self._is_trained, self._meter = policy, is_trained, meter

    def sample(self, prompts: Sequence[str], group: int) -> Batch:
        batch = self._policy.sample(prompts, group)
        self._meter.samples += len(prompts) * group
        return batch

    def greedy(self, prompts: Sequence[str]) -> Batch:
        self._meter.samples += len(prompts)
        return self._policy.greedy(prompts)

    def logp(self, batch: Batch) -> PerToken:
        logp = self._policy.logp(batch)
        if self._is_trained:
            self._meter.latest["policy"] = logp
        return logp
