"""GPT-2 run over a prefix tree, so that a prefix that many responses share is computed once.

The tree is laid out as one long sequence. Each token takes its position from its depth and
attends to its ancestors alone, which gives it the state it would have in its own sentence.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from course_lib.hardware.devices import CPU
from course_lib.hardware.free_memory import while_there_is_room
from course_lib.hardware.padding import padded
from course_lib.models.gpt2.attention import Attend, by_mask
from course_lib.models.gpt2.body import Body
from course_lib.models.network import Hidden, OnPrefixes, Prefix

Nodes = Int[Tensor, " node"]

CHUNK = 512  # nodes in one pass; attention costs the square of this


class GPT2OnPrefixes(OnPrefixes):
    """The trunk's state at every token is computed once. Each word is one token."""

    network: Any  # a Body that is also a Network

    def __init__(self, body: Body, prefixes: Sequence[Prefix], word_ids: list[int]) -> None:
        self.network, self._word_vectors = body, body.words[word_ids]
        ids, lines = _lay_out(prefixes)
        longest = max(map(len, lines))
        filled = [line + line[-1:] * (longest - len(line)) for line in lines]
        self._lines = torch.tensor(filled, device=CPU)
        tokens = torch.tensor(ids, device=body.device)
        positions = torch.tensor([len(line) - 1 for line in lines], device=body.device)
        self._states = self._run(
            lambda places, attend: body.trunk(tokens[places], positions[places], attend),
            torch.arange(len(ids), device=CPU),
        )

    def word_logits(self, prefixes: Nodes, words: Tensor) -> Tensor:
        return self.outputs(prefixes, self._word_vectors, words)

    def _hidden(self, prefixes: Nodes) -> Hidden:
        top = self.network.top
        return self._run(lambda places, attend: top(self._states[places], attend), prefixes)

    def _run(self, compute: Callable[[Nodes, Attend], Hidden], nodes: Nodes) -> Hidden:
        """Only `nodes` and their ancestors are computed."""
        outputs, device = [], self.network.device
        for chunk in while_there_is_room(nodes.split(CHUNK), device):
            needed, renumbered = self._lines[chunk].unique(return_inverse=True)
            places = padded(needed, device)  # no place looks at the repeats
            visible = torch.zeros((len(places),) * 2, dtype=torch.bool, device=CPU)
            visible.scatter_(1, torch.searchsorted(needed, self._lines[places]), True)
            hidden = compute(places.to(device), by_mask(visible.to(device)))
            outputs.append(hidden[renumbered[:, -1].to(device)])
        return torch.cat(outputs)


def _lay_out(prefixes: Sequence[Prefix]) -> tuple[list[int], list[list[int]]]:
    """Each place's token, and its line of ancestors down to itself.

    Place n holds the last token of prefix n. The prompts' earlier tokens come after all of those.
    """
    ids = [prefix.tokens[-1] for prefix in prefixes]
    lines: list[list[int]] = [[] for _ in prefixes]
    for node, (parent, tokens) in enumerate(prefixes):
        line = [] if parent is None else lines[parent]
        for token in tokens[:-1]:
            line = [*line, len(ids)]
            ids.append(token)
            lines.append(line)
        lines[node] = [*line, node]
    return ids, lines
