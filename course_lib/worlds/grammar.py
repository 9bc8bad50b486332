"""A language model held to a grammar, so that its responses can be listed.

In each slot of the grammar, the model's softmax is renormalised over the words allowed there.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from course_lib.core import Batch, Critic, Defaults, RewardModel, TrainablePolicy
from course_lib.core.shapes import Ints, PerSample, PerToken, Scalar
from course_lib.errors import InputError
from course_lib.hardware.devices import CPU
from course_lib.hardware.memory import explaining_memory
from course_lib.hardware.padding import padded
from course_lib.tree.prefix_tree import PerBranch, PrefixTree
from course_lib.tree.softmax import BranchSoftmax, write_by_token
from course_lib.worlds.general.grammar import PhraseTree
from course_lib.worlds.general.network import Network
from course_lib.worlds.network.body import Body
from course_lib.worlds.table import TableWorld
from course_lib.worlds.tree_network import FrozenTrunk

Trunk = FrozenTrunk | PhraseTree

SCORES_AT_ONCE = 2**22  # nodes × words


class _OnTrunk:
    """A trainable copy of the model's last blocks, on the shared trunk."""

    def __init__(self, tree: PrefixTree, trunk: Any, head: Tensor) -> None:
        self._tree, self._trunk, self.head = tree, trunk, head
        self.body = trunk.body.trainable()

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self.body.trained()
        if isinstance(self.head, nn.Parameter):
            yield self.head

    def _outputs(self, nodes: Ints) -> Tensor:
        """The head's outputs at each of these distinct nodes, in float64."""
        hidden = self._trunk.under(self.body, padded(torch.from_numpy(nodes), self.body.device))
        return (hidden @ self.head.T).cpu().double()[: len(nodes)]

    def branch_logits(self, nodes: Ints) -> PerBranch:
        """The head's score for each branch that leaves `nodes`, and 0 for the others."""
        tree, needed, step = self._tree, np.unique(nodes), max(1, SCORES_AT_ONCE // len(self.head))
        logits = torch.zeros(len(tree.parent), dtype=torch.float64, device=CPU)
        for some in np.split(needed, range(step, len(needed), step)):
            branches = np.flatnonzero(np.isin(tree.parent, some))
            places = some.searchsorted(tree.parent[branches]), tree.token[branches]
            scores = self._outputs(some)[tuple(map(torch.from_numpy, places))]
            logits[torch.from_numpy(branches)] = scores
        return logits


class GrammarPolicy(_OnTrunk):
    def __init__(self, tree: PrefixTree, trunk: Trunk) -> None:
        super().__init__(tree, trunk, trunk.word_vectors)

    def logp(self, batch: Batch) -> PerToken:
        logits = self.branch_logits(self._tree.parent[self._tree.branches(batch)])
        return BranchSoftmax(self._tree, logits).token_logp(logits, batch)

    @torch.no_grad()
    def sample(self, prompts: Sequence[str], group: int) -> Batch:
        return write_by_token(self._tree, prompts, group, self._softmax_at)

    def _softmax_at(self, nodes: Ints) -> BranchSoftmax:
        return BranchSoftmax(self._tree, self.branch_logits(nodes))


class PhrasePolicy(GrammarPolicy):
    def branch_logits(self, nodes: Ints) -> PerBranch:
        return self._trunk.branch_logits(self.body, nodes)


class GrammarCritic(_OnTrunk):
    def __init__(self, tree: PrefixTree, trunk: Trunk) -> None:
        super().__init__(tree, trunk, nn.Parameter(torch.zeros_like(trunk.word_vectors[:1])))

    def __call__(self, batch: Batch) -> PerToken:
        prefixes = self._tree.parent[self._tree.branches(batch)]
        nodes = np.unique(prefixes)
        return self._outputs(nodes)[torch.from_numpy(nodes.searchsorted(prefixes)), 0] * batch.mask


class GrammarRewardModel(_OnTrunk):
    """A response's score is a sum over its words, each scored in the light of its prefix."""

    def __init__(self, tree: PrefixTree, trunk: Trunk) -> None:
        super().__init__(tree, trunk, nn.Parameter(torch.zeros_like(trunk.word_vectors)))

    def __call__(self, batch: Batch) -> PerSample:
        branches = self._tree.branches(batch)
        return self.branch_logits(self._tree.parent[branches])[torch.from_numpy(branches)].sum(-1)

    def penalty(self) -> Scalar:
        return self.head.square().sum().cpu() / 2


class GrammarWorld(TableWorld):
    """The reference and the reward never change, so they are scored once and looked up."""

    defaults = Defaults(beta=0.25, steps=170, learning_rate=3e-4, group=64)
    is_neural = True

    @explaining_memory("the number of prompts or of choices in the slots, or trained_blocks")
    def __init__(
        self,
        body: Body | Network,
        tokenizer: Any,
        prompts: Sequence[str],
        slots: Sequence[Sequence[str]],
        score: Callable[[Sequence[str]], Sequence[float]],
    ) -> None:
        responses = dict.fromkeys(itertools.product(*slots), True)
        tree = PrefixTree(dict.fromkeys(prompts, responses))
        if len(set(tree.enumeration.responses[0])) < len(responses):
            raise InputError(
                "Two different choices from the slots spell the same response. Reword one."
            )
        words = (
            tokenizer.encode(f" {word}", add_special_tokens=False) for word in tree.vocabulary[1:]
        )
        word_ids = [[tokenizer.eos_token_id], *words]
        prompt_ids = [tokenizer.encode(prompt) or [tokenizer.eos_token_id] for prompt in prompts]
        self._policy = GrammarPolicy if isinstance(body, Body) else PhrasePolicy
        self._trunk: Trunk = (
            FrozenTrunk(body, tree, prompt_ids, [token for (token,) in word_ids])
            if isinstance(body, Body)
            else PhraseTree(body, tree, prompt_ids, word_ids)
        )
        with torch.no_grad():
            logits = self._policy(tree, self._trunk).branch_logits(tree.parent)
        sentences = [f"{prompt} {' '.join(words)}." for prompt in prompts for words in responses]
        rewards = torch.tensor(score(sentences), dtype=torch.float64, device=CPU)
        super().__init__(tree, logits, rewards)

    def new_policy(self) -> TrainablePolicy:
        return self._policy(self._tree, self._trunk)

    def new_critic(self) -> Critic:
        return GrammarCritic(self._tree, self._trunk)

    def new_reward_model(self) -> RewardModel:
        return GrammarRewardModel(self._tree, self._trunk)
