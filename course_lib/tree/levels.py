"""The tree one token position at a time, for sums that go from the last token to the first."""

from dataclasses import dataclass

import numpy as np

from course_lib.core import World
from course_lib.core.shapes import Floats, Ints
from course_lib.tree.prefix_tree import tree_of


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
