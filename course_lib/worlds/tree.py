"""The responses of a counted world, as one prefix tree for each prompt.

A node is a prefix and a branch is a token that can follow it. A policy over the tree is one
logit for each branch, so its size follows the number of responses, whatever the vocabulary.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core import Batch, Enumeration
from course_lib.core.batch import FROM_ANOTHER_WORLD
from course_lib.core.settings import check_batch, check_groups
from course_lib.core.shapes import Ints, PerResponse, PerToken, TokenIds
from course_lib.errors import InputError

Words = tuple[str, ...]
PerBranch = Float[Tensor, " branch"]

END = 0  # the end token's id, and the filler under padding
END_TEXT = "<end>"
MAX_CELLS = 50_000_000  # prompts × the most responses to one prompt × the longest response
MAX_SAMPLES = 100_000_000  # in one batch, over all prompts

# Node 0 stands after every response, with two branches that belong to no tree. PADDING has
# log-probability 0, and IMPOSSIBLE has −∞. The prompts' roots are nodes 1, 2, and so on.
ENDED = 0
PADDING, IMPOSSIBLE = 0, 1


class TreeBatch(Batch):
    """Responses by their `index`, which counts through the enumeration row by row."""

    def __init__(self, tree: "PrefixTree", prompts: Sequence[str], index: Ints) -> None:
        self.tree, self.prompts, self.index = tree, tuple(prompts), index

    @property
    def group(self) -> int:
        return int(self.index.shape[1])

    @cached_property
    def tokens(self) -> TokenIds:
        return torch.from_numpy(self.tree.tokens.take(self.index, axis=0))

    @cached_property
    def mask(self) -> PerToken:
        return torch.from_numpy(self.tree.masks.take(self.index, axis=0))

    @cached_property
    def branches(self) -> Ints:
        return self.tree.paths.take(self.index, axis=0)

    def take(self, members: Tensor | slice) -> Batch:
        chosen = members if isinstance(members, slice) else members.numpy()
        each_its_own = isinstance(members, Tensor) and members.dim() == 2
        rows = np.arange(len(self.prompts))[:, None] if each_its_own else slice(None)
        return TreeBatch(self.tree, self.prompts, self.index[rows, chosen])

    def take_prompts(self, rows: Sequence[int]) -> Batch:
        return TreeBatch(self.tree, [self.prompts[row] for row in rows], self.index[list(rows)])


class PrefixTree:
    """`responses` maps each prompt to its responses, and each of those to "can it be drawn?"."""

    def __init__(self, responses: Mapping[str, Mapping[Words, bool]]) -> None:
        self.prompts = tuple(responses)
        lengths = {len(words) for listed in responses.values() for words in listed}
        self.has_end_token = len(lengths) > 1 or lengths == {0}
        self.width = max(len(listed) for listed in responses.values())
        self.depth = max(lengths) + self.has_end_token
        _check_size(len(self.prompts), self.width, self.depth)

        words_used = {word for listed in responses.values() for words in listed for word in words}
        self.vocabulary = (END_TEXT, *sorted(words_used))
        self._rows = {prompt: row for row, prompt in enumerate(self.prompts)}
        texts = tuple(tuple(" ".join(words) for words in row) for row in responses.values())
        self._columns = [{text: i for i, text in enumerate(row)} for row in texts]
        self._grow(responses)
        everything = np.arange(len(self.paths)).reshape(-1, self.width)
        self.enumeration = Enumeration(TreeBatch(self, self.prompts, everything), texts)

    def _grow(self, responses: Mapping[str, Mapping[Words, bool]]) -> None:
        """Number the nodes, each after its parent, and the branches between them."""
        ids = {word: i for i, word in enumerate(self.vocabulary[1:], start=1)}
        self.node_count = 1 + len(self.prompts)
        branches = [(ENDED, END, ENDED, 0)] * 2  # parent, token, child, the response it ends
        branch_from: dict[tuple[int, int], int] = {}
        shape = (len(self.prompts) * self.width, self.depth)
        self.tokens, self.masks = np.full(shape, END, np.int64), np.zeros(shape)
        paths = np.full(shape, PADDING, np.int64)
        paths[:, 0] = IMPOSSIBLE

        for row, listed in enumerate(responses.values()):
            for index, (words, possible) in enumerate(listed.items(), start=row * self.width):
                spelled = [ids[word] for word in words] + [END] * self.has_end_token
                self.tokens[index, : len(spelled)], self.masks[index, : len(spelled)] = spelled, 1
                node, path = row + 1, []
                for position, token in enumerate(spelled if possible else (), start=1):
                    branch = branch_from.setdefault((node, token), len(branches))
                    if branch == len(branches) and position == len(spelled):
                        branches.append((node, token, ENDED, index))
                    elif branch == len(branches):
                        branches.append((node, token, self.node_count, 0))
                        self.node_count += 1
                    path.append(branch)
                    node = branches[branch][2]
                paths[index, : len(path)] = path

        # Sorted by parent, so that a node's branches run from `first` to `last`.
        table = np.array(branches, np.int64)
        order = table[:, 0].argsort(kind="stable")
        self.parent, self.token, self.child, self._ends = np.ascontiguousarray(table[order].T)
        self.paths: Ints = order.argsort()[paths]
        self.paths_by_level = np.ascontiguousarray(self.paths.T)
        self.first = self.parent.searchsorted(np.arange(self.node_count))
        self.last = np.append(self.first[1:], len(order)) - 1
        self.last[ENDED] = PADDING

    def rows(self, prompts: Sequence[str]) -> list[int]:
        if isinstance(prompts, str):
            raise InputError(f"prompts must be a list of prompts, such as [{prompts!r}].")
        try:
            return [self._rows[prompt] for prompt in prompts]
        except KeyError as error:
            known = ", ".join(map(repr, self.prompts[:6]))
            raise InputError(f"No prompt {error} here. The prompts include {known}.") from None

    def starts(self, prompts: Sequence[str], group: int) -> Ints:
        """The prompts' rows, once it is known that a group of this size fits in memory."""
        check_batch(len(prompts), group, MAX_SAMPLES)
        return np.array(self.rows(prompts), np.int64)

    def walk(self, prompts: Sequence[str], group: int, draw: Callable[[Ints], Ints]) -> Batch:
        """Sample from the roots down. `draw` picks a branch from each of the nodes it is given."""
        nodes = (self.starts(prompts, group) + 1).repeat(group)
        index = np.zeros_like(nodes)
        for _ in range(self.depth):
            branches = draw(nodes)
            index += self._ends[branches]
            nodes = self.child[branches]
        return TreeBatch(self, prompts, index.reshape(-1, group))

    def own(self, batch: Batch) -> TreeBatch:
        if not isinstance(batch, TreeBatch) or batch.tree is not self:
            raise InputError(FROM_ANOTHER_WORLD)
        return batch

    def branches(self, batch: Batch) -> Ints:
        return self.own(batch).branches

    def encode(self, prompts: Sequence[str], responses: Sequence[Sequence[str]]) -> Batch:
        rows = self.rows(prompts)
        check_groups(prompts, responses)
        index = [
            [self._index(row, text) for text in group]
            for row, group in zip(rows, responses, strict=True)
        ]
        return TreeBatch(self, prompts, np.array(index, np.int64))

    def _index(self, row: int, text: str) -> int:
        column = self._columns[row].get(" ".join(text.split()))
        if column is None:
            raise InputError(f"{text!r} is not among the responses to {self.prompts[row]!r}.")
        return row * self.width + column

    def decode(self, batch: Batch) -> list[list[str]]:
        return [
            [" ".join(self.vocabulary[i] for i in response if i != END) for response in group]
            for group in batch.tokens.tolist()
        ]

    def logits_for(self, logp: PerResponse) -> PerBranch:
        """Logits that give the responses these log-probabilities: each branch's log mass."""
        # Finite, so that below a prefix of probability 0 the softmax is still defined.
        values = logp.detach().double().clamp_min(-1e300).flatten().numpy()
        mass = np.full(len(self.parent), -np.inf)
        np.logaddexp.at(mass, self.paths.ravel(), values.repeat(self.depth))
        mass[PADDING] = mass[IMPOSSIBLE] = 0.0
        return torch.from_numpy(mass)


def _check_size(prompts: int, width: int, depth: int) -> None:
    if prompts * width * depth > MAX_CELLS:
        raise InputError(
            f"Too large to list: {prompts:,} prompts × up to {width:,} responses × up to "
            f"{depth:,} tokens is past the limit of {MAX_CELLS:,}."
        )
