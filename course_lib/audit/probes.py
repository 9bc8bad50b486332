"""Small made-up batches, which show how a loss's coefficients respond to each of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from course_lib.audit.adapter import Inputs, LossAdapter
from course_lib.audit.batched_loss import differ, mismatch
from course_lib.audit.report import Audit
from course_lib.audit.task import Task

TOKENS = 4
INSIDE_CLIP, BELOW_CLIP, ABOVE_CLIP = 1.05, 0.6, 1.6  # importance ratios
FITS = 0.02  # the share of an effect that a formula for it may leave unexplained
LOG_RATIOS = torch.tensor(
    [
        [0.9, 0, 0, 0],
        [0, -0.8, 0, 0],
        [0, 0, 0, 0.6],
        [0.3, -0.5, 0.7, -0.9],
        [-0.4, -0.3, -0.2, 0.1],
    ],
    dtype=torch.float64,
)
KLTerm = Callable[[Tensor], Tensor]  # from log-ratios to what is subtracted from each coefficient


def plain_batch(task: Task, group: int) -> Inputs:
    """Responses of one length, from a policy that is still the reference, with no reward."""
    logp = torch.full((len(task.rows), group, TOKENS), -1.5, dtype=torch.float64)
    mask, reward = torch.ones_like(logp), torch.zeros_like(logp[..., 0])
    return Inputs(logp, logp.clone(), logp.clone(), mask, reward, task.beta)


def uneven_batch(task: Task) -> Inputs:
    """Lengths, rewards and log-ratios that all differ, whatever the task's own are like."""
    shape, random = (3, len(task.rows), task.group, TOKENS), torch.Generator().manual_seed(0)
    logp, ref_logp, reward = torch.rand(shape, generator=random, dtype=torch.float64)
    lengths = 1 + torch.arange(reward[..., 0].numel()).view(-1, task.group, 1) % 3
    mask = (torch.arange(TOKENS) < lengths).double()
    logp, ref_logp = -(0.5 + logp) * mask, -(0.5 + ref_logp) * mask
    return Inputs(logp, logp, ref_logp, mask, reward[..., 0], task.beta)


class RatioProbe:
    """The coefficients of a good and a bad token, in that order, as π/π_old moves away from 1.

    `inside`, `below` and `above` the usual clip range are multiples of those `at_one`.
    """

    def __init__(self, loss: LossAdapter, task: Task) -> None:
        self._loss, self._task = loss, task
        self.at_one = self.at(1.0)
        ratios = INSIDE_CLIP, BELOW_CLIP, ABOVE_CLIP
        self.inside, self.below, self.above = (self.at(ratio) / self.at_one for ratio in ratios)
        # A coefficient near 0 just inside the usual range is only a tight clip.
        error = (self.inside - INSIDE_CLIP).abs().max()
        self.misuses_ratio = bool(error > 0.02 and self.inside.min() > 0.1)

    def at(self, ratio: float) -> Tensor:
        """On responses of one token, where all ratios agree, with a reward that dwarfs the KL."""
        batch = plain_batch(self._task, max(2, self._task.group))
        batch.reward[:, :2] = torch.tensor([1.0, -1.0]) * 1000 * max(1.0, batch.beta)
        batch.old_logp[0, :2, 0] -= torch.tensor(ratio).log()
        return self._loss.coefficients(batch.truncated(1))[0, :2, 0]


@dataclass(frozen=True)
class Probe:
    """What a cause's detector is given: the audit's report, and experiments on one response.

    The response is the first in `batch`. Its reward is the mean of two others that are far apart,
    so a baseline cancels it, and a std hardly moves when its inputs change.
    """

    loss: LossAdapter
    task: Task
    group: int
    report: Audit

    @cached_property
    def batch(self) -> Inputs:
        batch = plain_batch(self.task, self.group)
        batch.reward[:, 1:3] = torch.tensor([self.spread, -self.spread])
        return batch

    @property
    def spread(self) -> float:
        return 300 * self.task.beta

    def coefficients(self, batch: Inputs) -> Tensor:
        return self.loss.coefficients(batch)[0, 0]

    def effect(self, batch: Inputs, **added: Tensor | float) -> Tensor:
        """How the response's coefficients change when these amounts are added to its inputs."""
        changed = batch.mapped(torch.clone)
        for name, amount in added.items():
            getattr(changed, name)[0, 0] += amount
        before = self.coefficients(batch)
        change = self.coefficients(replace(changed, old_logp=changed.logp)) - before
        return change * (change.abs() > 10 * self.loss.rounding * before.abs())

    @cached_property
    def credit(self) -> Tensor:
        """The effect of a little more reward, on each token."""
        return self.effect(self.batch, reward=self.spread / 100)

    @cached_property
    def kl_effect(self) -> Tensor:
        """The effect of each of LOG_RATIOS, made by lowering `ref_logp`."""
        return torch.stack([self.effect(self.batch, ref_logp=-x) for x in LOG_RATIOS])

    @cached_property
    def logp_effect(self) -> Tensor:
        """The effect of moving `logp` and `ref_logp` together, which changes no log-ratio."""
        return torch.stack([self.effect(self.batch, logp=x, ref_logp=x) for x in LOG_RATIOS])

    @cached_property
    def ratio(self) -> RatioProbe:
        return RatioProbe(self.loss, self.task)

    def kl_fits(self, terms: list[KLTerm], signs: tuple[int, ...] = (1, -1)) -> bool:
        """Whether the loss has one of these KL terms, with the right sign (1) or the wrong one."""
        effects = [-sign * self.kl_effect for sign in signs]
        return any(mismatch(x, term(LOG_RATIOS)) < FITS for term in terms for x in effects)

    def kl_weight(self, batch: Inputs, tokens: slice = slice(None)) -> Tensor:
        """The size of the KL term's effect on these tokens, relative to the reward's."""
        kl_effect = self.effect(batch, ref_logp=-LOG_RATIOS[0])[tokens]
        return kl_effect.norm() / self.effect(batch, reward=self.spread / 100)[tokens].norm()

    def std_effect(self, prompts: slice) -> Tensor:
        """The factor by which the KL's weight grows when these prompts' rewards are tripled."""
        wider = self.batch.mapped(torch.clone)
        wider.reward[prompts] *= 3
        return self.kl_weight(wider) / self.kl_weight(self.batch)

    def length_effect(self) -> Tensor:
        """The factor by which a good response's coefficients grow when its length is halved."""
        whole = self.batch.mapped(torch.clone)
        whole.reward[0, 0] = 2 * self.spread
        half = whole.mapped(torch.clone)
        for values in (half.logp, half.old_logp, half.ref_logp, half.mask):
            values[0, 0, TOKENS // 2 :] = 0.0
        return self.coefficients(half)[1] / self.coefficients(whole)[1]

    def depends_on_beta(self, batch: Inputs) -> bool:
        doubled = replace(batch, beta=2 * batch.beta)
        return differ(self.coefficients(batch), self.coefficients(doubled))
