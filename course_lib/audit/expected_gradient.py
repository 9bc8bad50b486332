"""A loss's expected gradient at every prefix, however rare.

A batch is sampled from the policy, and one member of a group is replaced by each possible response
in turn. The rest of the group stays the same, so a baseline's noise cancels between responses.
"""

import copy
import math
from typing import Self

import numpy as np
from numpy.random import Generator

from course_lib.audit import sampler
from course_lib.audit.adapter import COMPUTED
from course_lib.audit.batched_loss import BatchedLoss
from course_lib.audit.loops import FEWEST_ALIKE
from course_lib.audit.task import Task
from course_lib.core.shapes import Floats, Ints
from course_lib.tree.prefix_tree import PADDING

CHUNK = 200_000  # tokens in one call
# If prompts interact, responses inserted in other groups skew the batch's statistics. So at most
# one response in this many is an inserted one.
DILUTION = 32
FEW_PROMPTS = 6  # up to this many, a batch has only one inserted response
CALL_COST, OPERATION_COST = 6000, 30  # the overhead of a plain call, and of a loop's, in tokens


class ExpectedGradient:
    """A mean over about `draws` batches. Its random numbers are fixed, so a solver can converge.

    `diluted` spreads the inserted responses over that many times as many batches.
    """

    def __init__(
        self, loss: BatchedLoss, task: Task, draws: int, random: Generator, diluted: int = 1
    ) -> None:
        self._loss, self.task = loss, task
        self._anchor: tuple[Floats, Ints, Floats] | None = None
        prompts, width, half = len(task.rows), max(map(len, task.rows)), math.ceil(draws / 2)

        def twice(values: np.ndarray) -> np.ndarray:
            # Groups with a rare reward then differ from those without in nothing else.
            return np.concatenate([values, values])

        # A Latin hypercube: over the draws, each member of a group covers the policy evenly.
        strata = random.permuted(np.indices((half, prompts, task.group))[0], axis=0)
        self._uniform = twice((strata + random.random(strata.shape)) / half)
        self._replaced = twice(np.resize(random.permutation(task.group), half))
        self._seeds = twice(random.integers(2**31, size=half))
        order = twice(random.random(strata.shape))
        order[np.arange(2 * half), :, self._replaced] = np.inf
        self._rank, self._offset = order.argsort().argsort(), random.random(prompts)

        self._turns = turns = _turns(loss, task) * diluted
        shuffled = [np.resize(random.permutation(row), width) for row in task.rows]
        self._inserted = np.concatenate(shuffled)
        self._row, column = np.divmod(np.arange(prompts * width), width)
        self._batch = column * turns + self._row % turns
        # Chunks are of one size, since a merged call's scale depends on it.
        self._chunks = math.ceil(width * turns * _batch_size(task) / CHUNK)
        self._batches = self._chunks * math.ceil(width * turns / self._chunks)
        self._placed = np.full((self._batches, prompts), -1)  # the inserted response, if any
        self._placed[self._batch, self._row] = self._inserted
        self._together = _draws_in_a_call(loss, self._batches * _batch_size(task))

    def __call__(self, policy: Floats) -> Floats:
        """For each branch, as in `Task.gradient`. A value within rounding of 0 becomes 0."""
        task, (coefficients, *of_entropy) = self.task, self._derivatives(policy)
        drawing = task.tempered(policy, task.temperature)
        gradient = task.gradient(policy, coefficients, drawing)
        for weights in of_entropy:
            gradient += task.entropy_gradient(policy, weights, drawing)
        size = task.branch_means(drawing, np.abs(coefficients))
        size *= np.exp(np.minimum(drawing - policy, 0.0))
        return np.where(np.abs(gradient) > self._loss.adapter.rounding * size, gradient, 0.0)

    def mean_coefficients(self, policy: Floats) -> Floats:
        """For each branch."""
        drawing = self.task.tempered(policy, self.task.temperature)
        return self.task.branch_means(drawing, self._derivatives(policy)[0])

    def anchored(self, policy: Floats) -> Self:
        """The same, with this policy's groups kept and reweighted, which makes it smooth."""
        near = copy.copy(self)
        near._anchor = policy, *self._groups(policy)
        return near

    def _groups(self, policy: Floats) -> tuple[Ints, Floats]:
        if self._anchor is None:
            return sampler.draw_stratified(
                self.task, policy, self._uniform, self._rank, self._offset
            )
        anchor, groups, weights = self._anchor
        now, then = (sampler.response_logp(self.task, x)[groups] for x in (policy, anchor))
        is_kept = self._rank < self.task.group - 1
        weights = weights * np.exp(((now - then) * is_kept).sum(-1).clip(-30, 30))
        return groups, weights / weights.sum(0)

    def _derivatives(self, policy: Floats) -> Floats:
        """The mean of each of the adapter's derivatives, for each response and token."""
        task, takes = self.task, self._loss.adapter.takes
        kinds, optional = 1 + ("entropy" in takes), not takes.isdisjoint(COMPUTED)
        stratified, weights = self._groups(policy)
        # A group that holds no inserted response is only there for the batch's statistics.
        plain = sampler.draw(task, policy, self._uniform) if self._turns > 1 else stratified
        total, tokens = np.zeros((kinds, *task.path.shape)), task.path.shape[1]
        for first in range(0, len(weights), self._together):
            draws = np.arange(first, min(first + self._together, len(weights)))
            found = np.empty((len(draws) * self._batches, kinds, len(task.rows), tokens))
            for chunk in np.split(np.arange(len(found)), self._chunks):
                draw, placed = draws[chunk // self._batches], self._placed[chunk % self._batches]
                batches = np.where(placed[..., None] < 0, plain[draw], stratified[draw])
                member, (batch, row) = self._replaced[draw], np.nonzero(placed >= 0)
                batches[batch, row, member[batch]] = placed[batch, row]
                inputs = sampler.inputs(task, policy, batches, optional)
                derivatives = self._loss.derivatives(inputs, int(self._seeds[first])).numpy()
                found[chunk] = derivatives[:, np.arange(len(chunk)), :, member]
            inserted = found[(draws - first)[:, None] * self._batches + self._batch, :, self._row]
            weight = weights[draws][:, self._row]
            total[:, self._inserted] += np.einsum("drkt,dr->krt", inserted, weight)
        return total * (task.path != PADDING)


def cost_of_a_draw(loss: BatchedLoss, task: Task) -> int:
    """In tokens. Effort is budgeted by this and not by the clock, so that an audit repeats."""
    batches = max(map(len, task.rows)) * _turns(loss, task)
    tokens, calls = batches * _batch_size(task), batches if loss.mode == "plain" else 3
    looped = batches
    if loss.mode == "vectorised":
        looped = 0
    elif loss.mode == "by-kind":
        calls = min(batches * len(task.rows), FEWEST_ALIKE * _kinds(task))
        looped = calls if loss.mixes_prompts else calls // len(task.rows)
    in_loops = OPERATION_COST * loss.loop_operations * looped
    return tokens + in_loops + CALL_COST * calls // _draws_in_a_call(loss, tokens)


def _kinds(task: Task) -> int:
    """The number of responses that differ in their prompt, masks or reward."""
    layouts, rewards = task.layouts, task.reward.numpy().ravel()
    return sum(len(set(zip(layouts[row], rewards[row], strict=True))) for row in task.rows)


def _draws_in_a_call(loss: BatchedLoss, tokens: int) -> int:
    # A call has one seed, and a merged call's scale depends on its size.
    return max(1, CHUNK // tokens) if loss.mode == "vectorised" and not loss.is_random else 1


def shares_statistics(loss: BatchedLoss, task: Task) -> bool:
    """Whether a batch's statistics take in more than one inserted response."""
    return loss.mixes_prompts and (loss.mode == "merged" or len(task.rows) > FEW_PROMPTS)


def _turns(loss: BatchedLoss, task: Task) -> int:
    """The number of batches that the prompts are spread over, to keep to DILUTION."""
    prompts = len(task.rows)
    if not loss.mixes_prompts:
        return 1
    return prompts if prompts <= FEW_PROMPTS else min(prompts, math.ceil(DILUTION / task.group))


def _batch_size(task: Task) -> int:
    return len(task.rows) * task.group * task.path.shape[1]
