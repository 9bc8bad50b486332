"""Real training of a table policy with the audited loss, for several seeds at once.

A policy here has the axes (seed, branch). The loss gives the gradient with respect to its inputs,
and the softmax's part of the chain rule is written out, since NumPy is the quicker on a table.
Like a real model, the table has logits for a tool's tokens too, which the tool never uses.
"""

import itertools
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from course_lib.audit import sampler
from course_lib.audit.adapter import Inputs
from course_lib.audit.batched_loss import BatchedLoss
from course_lib.audit.job import Job
from course_lib.audit.task import Task
from course_lib.core.shapes import Floats, Ints
from course_lib.errors import InputError
from course_lib.training.optimiser import CosineAdam

# The number of seeds, by whether torch.vmap can run the loss.
SEEDS, FEW_SEEDS = {True: 8, False: 4}, {True: 3, False: 2}
MAX_WORK, MAX_KEPT = 1_000_000_000, 5_000_000  # in tokens, for each seed
UPDATE_COST = 10_000  # an update's overhead, in tokens


@dataclass(frozen=True)
class Runs:
    """Where each seed ended. If the loss failed on one, all stopped there, and `failure` is why."""

    logp: Tensor  # (seed, prompt, response)
    steps: int
    failure: str | None = None

    @property
    def pooled(self) -> Tensor:
        """The policy whose probabilities are the means over the seeds."""
        return self.logp.logsumexp(0) - np.log(len(self.logp))


def past_the_limit(job: Job) -> str | None:
    """Why this training is too much work, if it is."""
    task, regime = job.task, job.regime
    branches, batch = len(task.reference), len(task.rows) * task.group * task.path.shape[1]
    one_step = regime.updates * regime.minibatches * (UPDATE_COST + branches + batch)
    one_step += task.path.size
    if regime.steps * one_step > MAX_WORK:
        return (
            f"Too much to train: with this task, group, updates and minibatches, steps is limited "
            f"to {MAX_WORK // one_step:,}, and is {regime.steps:,}."
        )
    kept = min(regime.lag, regime.steps) * branches + regime.minibatches * batch
    if regime.steps and kept > MAX_KEPT:
        return (
            f"Too much to train: the lag and the minibatches would keep {kept:,} tokens in memory, "
            f"and the limit is {MAX_KEPT:,}."
        )
    return None


def simulate(
    job: Job, *, few_seeds: bool = False, start: Floats | None = None, label: str = "Training"
) -> Runs:
    """Train under `job.regime`, from the reference unless there is a `start`."""
    task, regime, random = job.task, job.regime, np.random.default_rng(job.seed)
    loss = tried_out(job)
    if loss.mode != "vectorised":
        loss.mode = "plain"  # one seed's batch must not change another's gradient
    seeds = (FEW_SEEDS if few_seeds else SEEDS)[loss.mode == "vectorised"]
    table = _Table(task, seeds)
    logits = np.tile(task.reference if start is None else start, (seeds, 1))
    weights = torch.from_numpy(logits).requires_grad_()  # they share their memory
    optimiser = CosineAdam([weights], regime.learning_rate, regime.steps)
    reference = np.tile(task.reference, (seeds, 1))
    history: deque[Floats] = deque(maxlen=min(regime.lag, regime.steps) + 1)
    policy = table.normalised(logits)

    for step in trange(regime.steps, desc=label, leave=False, disable=not job.progress):
        history.append(policy)
        drawing = reference if regime.pairs == "offline" else history[0]
        if regime.temperature != 1:
            drawing = table.normalised(drawing / regime.temperature)
        drawing = task.with_real_tool(drawing)
        drawn = [table.draw(drawing, random) for _ in range(regime.minibatches)]
        if regime.pairs:
            drawn = [_winners_first(task, responses, random) for responses in drawn]
        batches = [table.batch(responses, policy, drawing) for responses in drawn]

        for _, (places, batch) in itertools.product(range(regime.updates), batches):
            batch = replace(batch, logp=_at(places, policy))
            if "entropy" in job.adapter.takes:
                batch = replace(batch, entropy=_at(places, table.entropy(policy)))
            try:
                derivatives = loss.derivatives(batch, int(random.integers(2**31))).numpy()
            except InputError as error:
                return Runs(table.response_logp(policy), step, str(error))
            ascent = table.gradient(policy, places, *derivatives)
            optimiser.descend([torch.from_numpy(-ascent)], step)
            policy = table.normalised(logits)
    return Runs(table.response_logp(policy), regime.steps)


def control_runs(job: Job) -> Runs:
    """On fresh batches: as many of them, each moving the policy as far, and so as noisy."""
    regime = job.regime
    steps, rate = regime.steps * regime.minibatches, regime.learning_rate * regime.updates
    fresh = replace(regime, steps=steps, learning_rate=rate, updates=1, minibatches=1, lag=0)
    return simulate(replace(job, regime=fresh), label="Control runs")


def tried_out(job: Job) -> BatchedLoss:
    """The loss, tried on a few batches. Two have a lone best or worst response, however rare."""
    task, random = job.task, np.random.default_rng(job.seed)
    policy = task.perturbed(random, 0.5)
    responses = sampler.draw(task, policy, random.random((4, len(task.rows), task.group)))
    for batch, (lone, rest) in enumerate([(-1, 0), (0, -1)]):
        responses[batch] = [[row[lone], *[row[rest]] * (task.group - 1)] for row in task.rows]
    return BatchedLoss(job.adapter, sampler.inputs(task, policy, responses))


class _Table:
    """A task's arithmetic, for all seeds at once. A *place* is an index into a flat policy."""

    def __init__(self, task: Task, seeds: int) -> None:
        self._task, seed = task, np.arange(seeds)
        self._first_place = seed[:, None, None, None] * len(task.node)
        self._prefix = seed[:, None] * (task.node.max() + 1) + task.node
        self._first_of_prefix = np.unique(self._prefix, return_index=True)[1]
        self._ref_logp, self._reward = task.reference[task.path], task.reward.numpy().ravel()
        self._possible = np.flatnonzero(task.possible)  # one wide prompt pads all the others
        self._last_of_prompt = task.possible.sum(-1).cumsum() - 1
        # (seed, token, possible response)
        self._paths = self._first_place[..., 0] + task.path[self._possible].T

    def normalised(self, logits: Floats) -> Floats:
        largest = np.maximum.reduceat(logits.ravel(), self._first_of_prefix)
        shifted = logits - largest.take(self._prefix)
        return shifted - np.log(self._sums(np.exp(shifted))).take(self._prefix)

    def entropy(self, policy: Floats) -> Floats:
        """For each branch, the entropy of the policy at its prefix."""
        return self._sums(-np.exp(policy) * policy).take(self._prefix)

    def response_logp(self, policy: Floats) -> Tensor:
        logp = np.full((len(policy), *self._task.possible.shape), -np.inf)
        logp[:, self._task.possible] = self._possible_logp(policy)
        return torch.from_numpy(logp)

    def draw(self, policy: Floats, random: np.random.Generator) -> Ints:
        """Responses, with the axes (seed, prompt, group)."""
        chance = np.exp(self._possible_logp(policy))
        running = chance.cumsum()
        high = running.reshape(chance.shape)[:, self._last_of_prompt, None]
        low = np.append(0.0, high.ravel()[:-1]).reshape(high.shape)
        points = low + (high - low) * random.random((*high.shape[:2], self._task.group))
        drawn = running.searchsorted(np.minimum(points, np.nextafter(high, 0)), side="right")
        return self._possible[drawn % len(self._possible)]

    def batch(self, responses: Ints, old: Floats, drawing: Floats) -> tuple[Ints, Inputs]:
        """Each token's place, and the loss's arguments at the start of a step."""
        task = self._task
        places = self._first_place + task.path.take(responses, axis=0)
        fixed = self._ref_logp, task.mask, self._reward
        ref_logp, mask, reward = (torch.from_numpy(x.take(responses, axis=0)) for x in fixed)
        logp, sampler_logp = _at(places, old), _at(places, drawing)
        own = torch.from_numpy(task.policy_mask.take(responses, axis=0)) if task.has_tool else None
        given = logp, logp, ref_logp, mask, reward, task.beta, sampler_logp
        return places, Inputs(*given, policy_mask=own)

    def gradient(
        self, policy: Floats, places: Ints, by_logp: Floats, by_entropy: Floats | None = None
    ) -> Floats:
        """With respect to the logits, from that with respect to each token's logp and entropy."""

        def by_branch(values: Floats) -> Floats:
            return np.bincount(places.ravel(), values.ravel(), policy.size).reshape(policy.shape)

        # ∂ log p_a / ∂ logit_b is 1[a = b] − p_b, and ∂H / ∂ logit_b is −p_b (log p_b + H).
        chance, taken = np.exp(policy), by_branch(by_logp)
        gradient = taken - chance * self._sums(taken).take(self._prefix)
        if by_entropy is not None:
            weight = self._sums(by_branch(by_entropy)).take(self._prefix)
            gradient -= weight * chance * (policy + self.entropy(policy))
        return gradient

    def _sums(self, values: Floats) -> Floats:
        """Over the branches of each seed's each prefix."""
        return np.bincount(self._prefix.ravel(), values.ravel())

    def _possible_logp(self, policy: Floats) -> Floats:
        return self._task.with_real_tool(policy).take(self._paths).sum(1)


def _at(places: Ints, values: Floats) -> Tensor:
    return torch.from_numpy(values.take(places))


def _winners_first(task: Task, responses: Ints, random: np.random.Generator) -> Ints:
    """Pair each half of a group with the other. The first wins with chance σ(r₁ − r₂)."""
    first, second = np.split(responses, 2, axis=-1)
    reward = task.reward.numpy().ravel()
    wins = random.logistic(size=first.shape) < reward[first] - reward[second]
    return np.concatenate([np.where(wins, first, second), np.where(wins, second, first)], axis=-1)
