"""A counted world as flat arrays. A policy here is a log-probability for each branch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from course_lib.core import World
from course_lib.core.shapes import Floats, Ints
from course_lib.exact import Target
from course_lib.tree.levels import levels, most_in_node


@dataclass(frozen=True)
class Task:
    """Responses are counted through the enumeration. The last branch stands for "no choice"."""

    path: Ints  # (response, token): the branch that each token takes
    node: Ints  # for each branch, its prefix; in rising order
    reference: Floats  # for each branch
    mask: Floats  # (response, token)
    reward: Tensor  # (prompt, response)
    possible: np.ndarray  # (prompt, response)
    beta: float
    group: int

    @classmethod
    def of(cls, world: World, target: Target, group: int) -> Self:
        tree, cell = levels(world), world.enumeration.rows.cell
        path = np.full((target.logp.numel(), len(tree)), -1)
        node, reference = np.zeros(0, np.int64), np.zeros(0)
        for position, level in enumerate(tree):
            path[cell[level.responses], position] = len(node) + level.branch
            node = np.append(node, level.node + node.max(initial=-1) + 1)
            reference = np.append(reference, level.ref_logp)
        return cls(
            path=np.where(path < 0, len(node), path),
            node=np.append(node, node[-1] + 1),
            reference=np.append(reference, 0.0),
            mask=(path >= 0).astype(float),
            reward=target.rewards,
            possible=target.ref_logp.isfinite().numpy(),
            beta=target.beta,
            group=group,
        )

    @cached_property
    def rows(self) -> list[Ints]:
        """Each prompt's responses, by rising reward, so that even draws cover every reward."""
        order = self.reward.numpy().argsort(kind="stable")
        return [row[self.possible[p, row]] + p * len(row) for p, row in enumerate(order)]

    def normalised(self, logits: Floats) -> Floats:
        shifted = logits - most_in_node(logits, self.node)
        return shifted - np.log(np.bincount(self.node, np.exp(shifted)))[self.node]

    def response_logp(self, policy: Floats) -> Tensor:
        """(prompt, response)"""
        summed = policy[self.path].sum(-1).reshape(self.possible.shape)
        return torch.from_numpy(np.where(self.possible, summed, -np.inf))

    def branch_logp(self, logp: Tensor) -> Floats:
        """The policy that gives the responses these log-probabilities."""
        mass = np.full(len(self.node), -1e300)
        np.logaddexp.at(mass, self.path.ravel(), logp.flatten().numpy().repeat(self.path.shape[1]))
        return self.normalised(mass)

    def visits(self, policy: Floats) -> Floats:
        """The probability of reaching each branch and taking it."""
        chance = self.response_logp(policy).exp().flatten().numpy().repeat(self.path.shape[1])
        return np.bincount(self.path.ravel(), chance, len(policy))

    def perturbed(self, random: np.random.Generator, size: float) -> Floats:
        """A policy near the reference, in no direction that the reward would favour."""
        return self.normalised(self.reference + size * random.normal(size=len(self.reference)))

    def gradient(self, policy: Floats, coefficients: Floats) -> Floats:
        """Each branch's mean coefficient, less its prefix's. `coefficients` is (response, token).

        This is the natural gradient. The plain gradient in the logits is this times `visits`, a
        factor that would hide a rare prefix.
        """
        logp = policy[self.path]
        chance_of_rest = np.exp(logp[:, ::-1].cumsum(-1)[:, ::-1] - logp)
        mean = np.bincount(self.path.ravel(), (chance_of_rest * coefficients).ravel(), len(policy))
        return mean - np.bincount(self.node, np.exp(policy) * mean)[self.node]

    def true_gradient(self, policy: Floats) -> Floats:
        """That of J, where every token's coefficient is its response's shaped reward."""
        log_ratio = (policy - self.reference)[self.path].sum(-1, keepdims=True)
        return self.gradient(policy, self.reward.numpy().reshape(-1, 1) - self.beta * log_ratio)

    def lengthened(self, extra: Ints) -> Self:
        """The same task, with tokens that are certain added to the end of each response."""
        path = np.pad(self.path, ((0, 0), (0, extra.max())), constant_values=len(self.node) - 1)
        is_real = np.arange(path.shape[1]) < (self.mask.sum(-1) + extra)[:, None]
        return replace(self, path=path, mask=is_real.astype(float))
