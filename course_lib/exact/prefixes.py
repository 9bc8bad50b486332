"""The enumeration's responses, grouped by the prefixes that they share."""

from dataclasses import dataclass

import numpy as np
import torch

from course_lib.core import Policy, World
from course_lib.core.shapes import Floats, Ints, PerToken
from course_lib.maths import token_rewards
from course_lib.worlds.tree import tree_of


@dataclass(frozen=True)
class Level:
    """One token position. Responses are counted prompt by prompt, with no blanks."""

    responses: Ints  # those that can be drawn and have a token here
    branch: Ints  # for each of them, its prefix and token, numbered within the level
    node: Ints  # for each branch, its prefix; in rising order
    ref_logp: Floats  # for each branch


def levels(world: World) -> list[Level]:
    tree, found = tree_of(world), []
    ref_logp = tree.branch_logp(world.reference)
    for level in tree.levels():
        node = np.unique(level.prefix, return_inverse=True)[1]
        branches = tree.paths.values[level.places[level.example]]
        found.append(Level(level.responses, level.branch, node, ref_logp[branches]))
    return found


def most_in_node(values: Floats, node: Ints) -> Floats:
    """For each branch, the largest value among its prefix's branches."""
    return np.maximum.reduceat(values, np.flatnonzero(np.diff(node, prepend=-1)))[node]


@torch.no_grad()
def prefix_values(world: World, policy: Policy, beta: float) -> PerToken:
    """What a perfect critic would say of the enumeration.

    For each token, V(the prefix before it) = E[r − β Σ ℓ over the tokens still to come].
    """
    batch = world.enumeration.batch
    logp = policy.logp(batch)
    drift = logp - world.reference.logp(batch)
    rewards = token_rewards(world.reward(batch), drift, batch.mask, beta)
    to_come, chance = (x.flip(-1).cumsum(-1).flip(-1).flatten(0, 1) for x in (rewards, logp))
    weighted = (to_come * chance.exp()).numpy()
    values = np.zeros(weighted.shape)
    for position, level in enumerate(levels(world)):
        nodes, cells = level.node[level.branch], world.enumeration.rows.cell[level.responses]
        values[cells, position] = np.bincount(nodes, weighted[cells, position])[nodes]
    return torch.from_numpy(values).view(logp.shape)
