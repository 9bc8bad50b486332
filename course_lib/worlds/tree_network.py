"""GPT-2 run over a prefix tree, so that a prefix that many responses share is computed once.

The tree is laid out as one long sequence. Each token takes its position from its depth and
attends to its ancestors alone, which gives it the state it would have in its own sentence.
"""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from course_lib.hardware.devices import CPU
from course_lib.hardware.free_memory import while_there_is_room
from course_lib.hardware.padding import padded
from course_lib.tree.prefix_tree import ENDED, PrefixTree
from course_lib.worlds.network.attention import Attend, by_mask
from course_lib.worlds.network.body import Body, Hidden

Nodes = Int[Tensor, " node"]

CHUNK = 512  # nodes in one pass; attention costs the square of this


class FrozenTrunk:
    """The state of every token in the tree below the trained blocks, computed once.

    `prompt_ids` and `word_ids` are GPT-2's ids for the tree's prompts and vocabulary.
    """

    def __init__(
        self,
        body: Body,
        tree: PrefixTree,
        prompt_ids: Sequence[Sequence[int]],
        word_ids: Sequence[int],
    ) -> None:
        self.body, self.word_vectors = body, body.words[list(word_ids)]
        ids, lines = _lay_out(tree, prompt_ids, word_ids)
        longest = max(map(len, lines))
        padded = [line + line[-1:] * (longest - len(line)) for line in lines]
        self._lines = torch.tensor(padded, device=CPU)
        tokens = torch.tensor(ids, device=body.device)
        positions = torch.tensor([len(line) - 1 for line in lines], device=body.device)
        self._states = self._run(
            lambda places, attend: body.trunk(tokens[places], positions[places], attend),
            torch.arange(len(ids), device=CPU),
        )

    def under(self, body: Body, nodes: Nodes) -> Hidden:
        """The last hidden states at `nodes`, with the top of `body`."""
        return self._run(lambda places, attend: body.top(self._states[places], attend), nodes)

    def _run(self, compute: Callable[[Nodes, Attend], Hidden], nodes: Nodes) -> Hidden:
        """Only `nodes` and their ancestors are computed."""
        outputs, device = [], self.body.device
        for chunk in while_there_is_room(nodes.split(CHUNK), device):
            needed, renumbered = self._lines[chunk].unique(return_inverse=True)
            places = padded(needed, device)  # no place looks at the repeats
            visible = torch.zeros((len(places),) * 2, dtype=torch.bool, device=CPU)
            visible.scatter_(1, torch.searchsorted(needed, self._lines[places]), True)
            hidden = compute(places.to(device), by_mask(visible.to(device)))
            outputs.append(hidden[renumbered[:, -1].to(device)])
        return torch.cat(outputs)


def _lay_out(
    tree: PrefixTree, prompt_ids: Sequence[Sequence[int]], word_ids: Sequence[int]
) -> tuple[list[int], list[list[int]]]:
    """Each place's token, and its line of ancestors down to itself.

    Place n holds the last token of node n. The prompts' earlier tokens come after all of those.
    """
    ids = [0] * tree.node_count
    lines = [[node] for node in range(tree.node_count)]
    for root, prompt in enumerate(prompt_ids, start=1):
        line: list[int] = []
        for token in prompt[:-1]:
            line = [*line, len(ids)]
            ids.append(token)
            lines.append(line)
        ids[root], lines[root] = prompt[-1], [*line, root]
    branches = zip(tree.parent.tolist(), tree.token.tolist(), tree.child.tolist(), strict=True)
    for parent, token, child in branches:
        if child != ENDED:
            ids[child], lines[child] = word_ids[token], [*lines[parent], child]
    return ids, lines
