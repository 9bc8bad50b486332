"""The solver, which follows a loss's expected gradient from the reference until it vanishes."""

import contextlib
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from course_lib.audit.adapter import NotFinite
from course_lib.audit.batched_loss import BatchedLoss
from course_lib.audit.expected_gradient import ExpectedGradient, cost_of_a_draw
from course_lib.audit.metric import Metric
from course_lib.audit.stability import balancing_optimum, is_stable
from course_lib.audit.task import Task
from course_lib.core.shapes import Floats

CONVERGED = 1e-4  # a step, as a gap
AT_REST = 1e-3  # a gradient, as a share of that at the reference
DRAWS_FOR_A_GUESS, DRAWS_TO_CONFIRM = 4, 8
MOST_STEPS, STEPS_IN_A_REPEAT, REPEATS = 120, 12, 4
FASTER, SLOWER = 1.3, 0.5  # factors on a branch's rate, if its gradient keeps or changes its sign
ABANDONED = -60.0  # below this log-ratio a sound formula can overflow, and nothing is ever sampled


@dataclass(frozen=True)
class Descent:
    """Where one descent stopped. `recent` is a few steps earlier, to judge convergence by."""

    policy: Floats
    recent: Floats
    rate: Floats
    collapsed: bool


@dataclass(frozen=True)
class EndPoint:
    """The mean of some descents, each with its own random batches."""

    task: Task
    descents: tuple[Descent, ...]

    @property
    def policy(self) -> Floats:
        return self.task.normalised(np.mean([descent.policy for descent in self.descents], axis=0))

    @property
    def logp(self) -> Tensor:
        return self._mean([descent.policy for descent in self.descents])

    @property
    def collapsed(self) -> bool:
        return all(descent.collapsed for descent in self.descents)

    def noise(self, metric: Metric) -> float:
        """As a gap: the standard error over the descents, and how far their last steps moved."""
        mean, count = self.logp, len(self.descents)
        squares = sum(metric.gap(repeat, mean) ** 2 for repeat in self.repeats)
        standard_error = math.sqrt(squares / (count * max(1, count - 1)))
        return math.hypot(standard_error, metric.gap(self.recent_logp, mean))

    def error(self, metric: Metric) -> float:
        """The same for the distance from π*, in nats."""
        policies = self.logp, self.recent_logp, *self.repeats
        mean, recent, *repeats = (metric.target.measure_logp(x).kl_to_target for x in policies)
        spread = statistics.stdev(repeats) / math.sqrt(len(repeats)) if repeats[1:] else 0.0
        return spread + abs(mean - recent)

    @property
    def repeats(self) -> list[Tensor]:
        return [self.task.response_logp(descent.policy) for descent in self.descents]

    @property
    def recent_logp(self) -> Tensor:
        return self._mean([descent.recent for descent in self.descents])

    def _mean(self, policies: list[Floats]) -> Tensor:
        # A mean of responses' log-probabilities, so that several π* average to a π*.
        return torch.stack(list(map(self.task.response_logp, policies))).mean(0).log_softmax(-1)


class Solver:
    def __init__(self, loss: BatchedLoss, metric: Metric, random: np.random.Generator) -> None:
        self._loss, self._metric, self._random = loss, metric, random

    def solve(self, task: Task, tokens: float, near: EndPoint | None = None) -> EndPoint:
        """`tokens` is the work to spend on averaging, if the rest of the group matters."""
        fewest, metric = self._loss.fewest_draws, self._metric
        if near and (guessed := self._if_stable(task, lambda: metric.target.logp)):
            return guessed
        start, steps = (near.policy, MOST_STEPS // 4) if near else (task.reference, MOST_STEPS)
        first = self._descend(task, fewest, start, None, steps)
        if not first.collapsed and self._is_at_rest(task, first.policy):
            return EndPoint(task, (first,))
        for guess in (
            lambda: metric.target.logp,
            lambda: balancing_optimum(self._gradient(task, fewest), metric),
        ):
            if guessed := self._if_stable(task, guess):
                return guessed
        if first.collapsed:
            return EndPoint(task, (first,))
        affordable = tokens / (cost_of_a_draw(self._loss, task) * REPEATS * STEPS_IN_A_REPEAT)
        draws, descents = fewest * max(1, int(affordable / fewest)), [first]
        for _ in range(REPEATS):
            start = EndPoint(task, tuple(descents[-3:])).policy
            descents.append(self._descend(task, draws, start, first.rate, STEPS_IN_A_REPEAT))
        return EndPoint(task, tuple(descents[1:]))

    def _gradient(self, task: Task, draws: int) -> ExpectedGradient:
        return ExpectedGradient(self._loss, task, max(draws, self._loss.fewest_draws), self._random)

    def _is_at_rest(self, task: Task, policy: Floats) -> bool:
        """On fresh batches, which also shows that the rest of the group makes no difference."""
        weight = task.visits(policy) + task.visits(task.reference)
        here = self._gradient(task, DRAWS_TO_CONFIRM)(policy)
        at_first = self._gradient(task, 1)(task.reference)
        return bool(weight @ here**2 <= AT_REST**2 * weight @ at_first**2)

    def _if_stable(self, task: Task, guess: Callable[[], Tensor]) -> EndPoint | None:
        with contextlib.suppress(NotFinite):  # a guess may be far sharper than the loss's own end
            logp = guess()
            if is_stable(self._gradient(task, DRAWS_FOR_A_GUESS), self._metric, logp, self._random):
                policy = task.branch_logp(logp)
                return EndPoint(task, (Descent(policy, policy, np.ones_like(policy), False),))
        return None

    def _descend(
        self, task: Task, draws: int, policy: Floats, rate: Floats | None, steps: int
    ) -> Descent:
        """Like Rprop, each branch adapts its own rate, so the loss's scale does not matter."""
        expected = self._gradient(task, draws)
        floor = task.reference - max(300.0, 8 * self._metric.reward_range)
        visited, previous, small_steps, kept_rate = [policy], np.zeros_like(policy), 0, rate
        limit, step = np.ones_like(policy), np.zeros_like(policy)
        for _ in range(steps):
            try:
                gradient = expected(policy)
            except NotFinite:
                if (policy - task.reference)[task.path].sum(-1).min() > ABANDONED:
                    raise
                return Descent(policy, visited[-2:][0], np.ones_like(policy), collapsed=True)
            if rate is None:
                rate = kept_rate = np.full_like(policy, self._first_rate(task, expected))
            turn = np.sign(gradient) * np.sign(previous)
            change = np.where(turn > 0, FASTER, np.where(turn < 0, SLOWER, 1.0))
            limit = np.where(turn < 0, np.maximum(np.abs(step), limit / 2), limit) * change
            limit = np.minimum(limit, np.maximum(1.0, np.abs(policy - task.reference) / 2))
            rate = np.minimum(rate * change, 4 * limit / np.maximum(np.abs(gradient), 1e-300))
            step = np.clip(rate * gradient, -limit, limit)
            policy, previous = np.maximum(task.normalised(policy + step), floor), gradient
            visited.append(policy)
            moved = self._metric.gap(*map(task.response_logp, visited[-2:]))
            kept_rate = rate if moved > 0.02 else kept_rate
            small_steps = small_steps + 1 if moved < CONVERGED else 0
            if small_steps == 2:
                break
        assert kept_rate is not None
        collapsed = bool((policy <= floor).any())
        return Descent(policy, visited[-min(len(visited), 4)], kept_rate, collapsed)

    def _first_rate(self, task: Task, gradient: ExpectedGradient) -> float:
        """A rate that moves the reference's logits by at most 1, and about half way to π*."""
        size = np.abs(gradient(task.reference)).max()
        true = np.abs(task.true_gradient(task.reference)).max()
        return min(1.0, true / task.beta / 2) / size if size else 1.0
