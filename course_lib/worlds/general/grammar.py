"""A grammar's prefix tree under any causal language model, with words of any number of tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from course_lib.core.shapes import Ints
from course_lib.hardware.devices import CPU
from course_lib.tree.prefix_tree import ENDED, PerBranch, PrefixTree
from course_lib.worlds.general.network import Context, Network


class PhraseTree:
    """Stands where GPT-2's FrozenTrunk does, but computes every state afresh."""

    def __init__(
        self,
        body: Network,
        tree: PrefixTree,
        prompt_ids: Sequence[Sequence[int]],
        word_ids: Sequence[Sequence[int]],
    ) -> None:
        self.body, self._tree, self._words = body, tree, list(map(tuple, word_ids))
        self.word_vectors = torch.zeros(
            len(word_ids), body.width, device=body.device
        )  # a head's shape
        self._contexts: dict[int, Context] = {
            ENDED: (0,),
            **dict(enumerate(map(tuple, prompt_ids), start=1)),
        }
        for parent, token, child in zip(
            tree.parent.tolist(), tree.token.tolist(), tree.child.tolist(), strict=True
        ):
            if child != ENDED:
                self._contexts[child] = self._contexts[parent] + self._words[token]

    def under(self, body: Network, nodes: Tensor) -> Tensor:
        return body.states([self._contexts[node] for node in nodes.tolist()])

    def branch_logits(self, body: Network, nodes: Ints) -> PerBranch:
        """For each branch that leaves `nodes`, the log-probability of its word's tokens."""
        tree, contexts, tokens, owners = self._tree, [], [], []
        for branch in np.flatnonzero(np.isin(tree.parent, nodes) & (tree.parent != ENDED)).tolist():
            before, word = self._contexts[int(tree.parent[branch])], self._words[tree.token[branch]]
            contexts += [before + word[:piece] for piece in range(len(word))]
            tokens += word
            owners += [branch] * len(word)
        logits = torch.zeros(len(tree.parent), dtype=torch.float64, device=CPU)
        return logits.index_add(0, torch.tensor(owners, device=CPU), body.logp(contexts, tokens))
