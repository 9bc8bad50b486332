"""Responses to prompts, as tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from course_lib.core.shapes import PerSample, PerToken, TokenIds
from course_lib.errors import InputError

FROM_ANOTHER_WORLD = (
    "This batch is from another world. If you ran the cell that makes the world again, also run "
    "the cells after it. To move text between worlds, use `decode` and `encode`."
)


class Batch(ABC):
    """The same number of responses to each prompt, padded on the right to one length.

    Each world has its own kind, which carries whatever makes scoring it quick.
    """

    prompts: tuple[str, ...]

    @property
    @abstractmethod
    def group(self) -> int: ...

    @property
    @abstractmethod
    def tokens(self) -> TokenIds: ...

    @property
    @abstractmethod
    def mask(self) -> PerToken:
        """1.0 on real tokens, the end token among them, and 0.0 on padding."""

    @property
    def policy_mask(self) -> PerToken:
        """1.0 on the real tokens that the policy chose. A loss on tokens should use this one.

        It is `mask` in a world where nothing else, such as a tool, writes any.
        """
        return self.mask

    @property
    def sampler_logp(self) -> PerToken | None:
        """Each token's log-probability when it was drawn; None if it was not drawn."""
        return None

    @abstractmethod
    def take(self, members: Tensor | slice) -> "Batch":
        """Some responses of each group: by one index for all prompts, or one row of them each."""

    @abstractmethod
    def take_prompts(self, rows: Sequence[int]) -> "Batch":
        """Some of the prompts, each with its whole group."""

    def per_response(self, score: Callable[["Batch"], PerSample]) -> PerSample:
        """`score(self)`, for a function that scores each response alone.

        A batch that is mostly padding may call it on smaller ones, which hold little padding.
        """
        return score(self)

    def reordered(self, order: Callable[["Batch"], Tensor]) -> "Batch":
        """`take(order(self))`, for a function that puts each group in an order of its own.

        A large batch may call it on a few prompts at a time, from the first to the last.
        """
        return self.take(order(self))

    def __repr__(self) -> str:
        return f"<batch of {self.group:,} responses to each of {len(self.prompts):,} prompts>"


@dataclass(frozen=True)
class Comparisons:
    """Pairs of responses: each one in `chosen` was preferred to its partner in `rejected`."""

    chosen: Batch
    rejected: Batch

    def __post_init__(self) -> None:
        if (self.chosen.prompts, self.chosen.group) != (self.rejected.prompts, self.rejected.group):
            raise InputError("chosen and rejected need the same prompts and the same group size.")

    @property
    def population(self) -> int:
        """How many pairs `draw` chooses among."""
        return self.chosen.group

    def draw(self, pairs: int) -> "Comparisons":
        """A minibatch of `pairs` for each prompt, drawn with replacement."""
        members = torch.randint(self.chosen.group, (pairs,))
        return Comparisons(self.chosen.take(members), self.rejected.take(members))
