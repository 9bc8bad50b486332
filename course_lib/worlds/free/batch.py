"""Batches of free text, and what is remembered about their responses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from course_lib.core import Batch
from course_lib.core.shapes import PerToken, TokenIds
from course_lib.hardware.devices import CPU


class Memo:
    """A tensor for each response in a pool, filled in as it is computed."""

    def __init__(self, size: int) -> None:
        self._size, self._values = size, torch.empty(0, device=CPU)
        self._known = torch.zeros(size, dtype=torch.bool, device=CPU)

    def missing(self, responses: Tensor) -> Tensor:
        return responses[~self._known[responses]].unique()

    def store(self, responses: Tensor, values: Tensor) -> None:
        if not len(self._values):
            self._values = values.new_empty((self._size, *values.shape[1:]))
        self._values[responses.to(values.device)] = values
        self._known[responses] = True

    def fetch(self, responses: Tensor) -> Tensor:
        return self._values[responses.to(self._values.device)]


@dataclass(eq=False)
class Pool:
    """Responses that were sampled or encoded together. Minibatches of them share its memos."""

    language: object
    prompt_ids: Sequence[Sequence[int]]
    owners: Int[Tensor, " response"]
    tokens: Int[Tensor, "response token"]
    lengths: Int[Tensor, " response"]
    prompt_states: dict[tuple[int, bool], Float[Tensor, "place feature"]] = field(
        default_factory=dict
    )
    _memos: dict[tuple[str, bool], Memo] = field(default_factory=dict)

    def memo(self, name: str, mixed: bool) -> Memo:
        """One for each precision, so that a measurement never reuses a rounded value."""
        if (name, mixed) not in self._memos:
            self._memos[name, mixed] = Memo(len(self.tokens))
        return self._memos[name, mixed]


class TextBatch(Batch):
    def __init__(
        self, pool: Pool, prompts: Sequence[str], index: Int[Tensor, "prompt group"]
    ) -> None:
        self.pool, self.prompts, self.index = pool, tuple(prompts), index

    @property
    def group(self) -> int:
        return self.index.shape[1]

    @cached_property
    def tokens(self) -> TokenIds:
        return self.pool.tokens[self.index]

    @cached_property
    def mask(self) -> PerToken:
        # From the lengths: the padding is the end token's id, so the ids cannot tell.
        steps = torch.arange(self.pool.tokens.shape[1], device=CPU)
        return (steps < self.pool.lengths[self.index][..., None]).double()

    def take(self, members: Tensor | slice) -> Batch:
        if isinstance(members, Tensor) and members.dim() == 2:
            rows = torch.arange(len(self.prompts), device=CPU)[:, None]
            return TextBatch(self.pool, self.prompts, self.index[rows, members])
        return TextBatch(self.pool, self.prompts, self.index[:, members])

    def take_prompts(self, rows: Sequence[int]) -> Batch:
        return TextBatch(self.pool, [self.prompts[row] for row in rows], self.index[list(rows)])
