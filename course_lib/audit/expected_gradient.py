"""A loss's expected gradient at every prefix, however rare.

A batch is sampled from the policy, and one member of a group is replaced by each possible response
in turn. The rest of the group stays the same, so a baseline's noise cancels between responses.
"""

import math

import numpy as np
from numpy.random import Generator

from course_lib.audit import sampler
from course_lib.audit.batched_loss import BatchedLoss
from course_lib.audit.task import Task
from course_lib.core.shapes import Floats
from course_lib.tree.prefix_tree import PADDING

CHUNK = 200_000  # tokens in one call
# If prompts interact, responses inserted in other groups skew the batch's statistics. So at most
# one response in this many is an inserted one.
DILUTION = 32
CALL_COST = 6000  # a plain call's overhead, in tokens


class ExpectedGradient:
    """A mean over `draws` batches. Its random numbers are fixed, so that a solver can converge."""

    def __init__(self, loss: BatchedLoss, task: Task, draws: int, random: Generator) -> None:
        self._loss, self.task = loss, task
        prompts, width = len(task.rows), max(map(len, task.rows))
        # A Latin hypercube: over the draws, each member of a group covers the policy evenly.
        strata = random.permuted(np.indices((draws, prompts, task.group))[0], axis=0)
        self._uniform = (strata + random.random(strata.shape)) / draws
        self._replaced = np.resize(random.permutation(task.group), draws)
        self._seeds = random.integers(2**31, size=draws)

        turns = _turns(loss, task)
        shuffled = [np.resize(random.permutation(row), width) for row in task.rows]
        self._inserted = np.concatenate(shuffled)
        self._row, column = np.divmod(np.arange(prompts * width), width)
        self._batch = column * turns + self._row % turns
        # Chunks are of one size, since a merged call's scale depends on it.
        self._chunks = math.ceil(width * turns * _batch_size(task) / CHUNK)
        self._batches = self._chunks * math.ceil(width * turns / self._chunks)

    def __call__(self, policy: Floats) -> Floats:
        """For each branch, as in `Task.gradient`. A value within rounding of 0 becomes 0."""
        coefficients = self._coefficients(policy)
        gradient = self.task.gradient(policy, coefficients)
        size = np.zeros_like(gradient)
        np.maximum.at(size, self.task.path.ravel(), np.abs(coefficients).ravel())
        return np.where(np.abs(gradient) > self._loss.adapter.rounding * size, gradient, 0.0)

    def _coefficients(self, policy: Floats) -> Floats:
        task, total = self.task, np.zeros(self.task.path.shape)
        sampled = sampler.draw(task, policy, self._uniform)
        found = np.empty((self._batches, len(task.rows), task.path.shape[1]))
        for batch, member, seed in zip(sampled, self._replaced, self._seeds, strict=True):
            members = np.tile(batch[:, member], (self._batches, 1))
            members[self._batch, self._row] = self._inserted
            for chunk in np.split(np.arange(self._batches), self._chunks):
                responses = np.repeat(batch[None], len(chunk), axis=0)
                responses[:, :, member] = members[chunk]
                inputs = sampler.inputs(task, policy, responses)
                found[chunk] = self._loss.coefficients(inputs, int(seed))[:, :, member].numpy()
            total[self._inserted] += found[self._batch, self._row]
        return total * (task.path != PADDING) / len(sampled)


def cost_of_a_draw(loss: BatchedLoss, task: Task) -> int:
    """In tokens. Effort is budgeted by this and not by the clock, so that an audit repeats."""
    batches = max(map(len, task.rows)) * _turns(loss, task)
    overhead = CALL_COST * (batches if loss.mode == "plain" else 3)
    return batches * _batch_size(task) + overhead


def _turns(loss: BatchedLoss, task: Task) -> int:
    """The number of batches that the prompts are spread over, to keep to DILUTION."""
    return min(len(task.rows), math.ceil(DILUTION / task.group)) if loss.mixes_prompts else 1


def _batch_size(task: Task) -> int:
    return len(task.rows) * task.group * task.path.shape[1]
