"""A loss's expected gradient, at every prefix, however rare.

Each response in turn takes one seat in a batch whose other seats were drawn from the policy. All
of a prompt's responses meet the same companions, so a baseline's noise cancels between them.
"""

import math

import numpy as np

from course_lib.audit.calling import Caller
from course_lib.audit.task import Task
from course_lib.core.shapes import Floats

CHUNK = 200_000  # tokens in one call
# If prompts interact, the responses on trial in other rows skew the batch's statistics. So they
# are kept below one seat in this many.
DILUTION = 32
CALL_COST = 6000  # a plain call's overhead, in tokens


class ExpectedGradient:
    """Over `draws` sets of companions. Its random numbers are fixed, so that a solver settles."""

    def __init__(self, caller: Caller, task: Task, draws: int, random: np.random.Generator) -> None:
        self._caller, self.task = caller, task
        prompts, width = len(task.rows), max(map(len, task.rows))
        # A Latin hypercube: over the draws, each seat covers the policy's range evenly.
        strata = random.permuted(np.indices((draws, prompts, task.group))[0], axis=0)
        self._uniform = (strata + random.random(strata.shape)) / draws
        self._seats = np.resize(random.permutation(task.group), draws)
        self._seeds = random.integers(2**31, size=draws)

        turns = _turns(caller, task)
        self._on_trial = np.concatenate(
            [np.resize(random.permutation(row), width) for row in task.rows]
        )
        self._row, column = np.divmod(np.arange(prompts * width), width)
        self._batch = column * turns + self._row % turns
        # Chunks are of one size, since a merged call's scale depends on it.
        self._chunks = math.ceil(width * turns * _batch_size(task) / CHUNK)
        self._batches = self._chunks * math.ceil(width * turns / self._chunks)

    def __call__(self, policy: Floats) -> Floats:
        """The pull on each branch. What is within rounding of 0 is 0."""
        weights = self._weights(policy)
        pull = self.task.pull(policy, weights)
        size = np.zeros_like(pull)
        np.maximum.at(size, self.task.path.ravel(), np.abs(weights).ravel())
        return np.where(np.abs(pull) > self._caller.loss.rounding * size, pull, 0.0)

    def _weights(self, policy: Floats) -> Floats:
        task, total = self.task, np.zeros(self.task.path.shape)
        companions = task.draw(policy, self._uniform)
        weights = np.empty((self._batches, len(task.rows), task.path.shape[1]))
        for others, seat, seed in zip(companions, self._seats, self._seeds, strict=True):
            seated = np.tile(others[:, seat], (self._batches, 1))
            seated[self._batch, self._row] = self._on_trial
            for chunk in np.split(np.arange(self._batches), self._chunks):
                responses = np.repeat(others[None], len(chunk), axis=0)
                responses[:, :, seat] = seated[chunk]
                found = self._caller.weights(task.inputs(policy, responses), int(seed))
                weights[chunk] = found[:, :, seat].numpy()
            total[self._on_trial] += weights[self._batch, self._row]
        return total * (task.path < len(policy) - 1) / len(companions)


def cost_of_a_draw(caller: Caller, task: Task) -> int:
    """In tokens. Effort is budgeted by this and not by the clock, so that an audit repeats."""
    batches = max(map(len, task.rows)) * _turns(caller, task)
    overhead = CALL_COST * (batches if caller.way == "plain" else 3)
    return batches * _batch_size(task) + overhead


def _turns(caller: Caller, task: Task) -> int:
    return min(len(task.rows), math.ceil(DILUTION / task.group)) if caller.mixes_prompts else 1


def _batch_size(task: Task) -> int:
    return len(task.rows) * task.group * task.path.shape[1]
