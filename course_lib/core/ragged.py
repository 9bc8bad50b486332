"""A number for each response, where prompts have different numbers of responses."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from course_lib.core.shapes import Flat, Ints, PerPrompt, PerResponse

SMALL = 100_000  # cells; a rectangle of this size costs little, however empty it is


def is_mostly_padding(cells: int, filled: float) -> bool:
    return cells > max(SMALL, 4 * filled)


class Rows:
    """Where each prompt's responses stand in a flat tensor, which holds no blanks.

    The functions of `maths` take rectangles. Where one rectangle would be mostly blanks, they are
    given several, each with the prompts that have about as many responses.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = np.array(sizes, np.int64)
        self.starts: Ints = self.sizes.cumsum() - self.sizes
        self.total, self.width = sum(sizes), max(sizes)
        self.shape = (len(sizes), self.width)
        self.is_even = self.total == math.prod(self.shape)
        self.is_mostly_blank = is_mostly_padding(math.prod(self.shape), self.total)

    @cached_property
    def row(self) -> Ints:
        """For each response, its prompt's number."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    @cached_property
    def column(self) -> Ints:
        """For each response, its place among its prompt's."""
        return np.arange(self.total) - self.starts[self.row]

    @cached_property
    def cell(self) -> Ints:
        """For each response, its place in the one rectangle, counting row by row."""
        return self.row * self.width + self.column

    def __iter__(self) -> Iterator[slice]:
        return map(slice, self.starts.tolist(), (self.starts + self.sizes).tolist())

    def flat(self, values: PerResponse) -> Flat:
        if self.is_even:
            return values.flatten()
        return values.take(torch.from_numpy(self.cell))

    def padded(self, values: Flat, blank: float) -> PerResponse:
        if self.is_even:
            return values.reshape(self.shape)
        return values.new_full(self.shape, blank).put_(torch.from_numpy(self.cell), values)

    def reduce(self, function: Callable[..., Tensor], logp: Flat, *values: Flat) -> PerPrompt:
        """A function that gives a number for each prompt. A blank has probability 0 and value 0."""
        if self.is_even:
            return function(*(x.reshape(self.shape) for x in (logp, *values)))
        results = torch.cat([function(*block.of(logp, values)) for block in self._blocks])
        return results[self._prompt_order]

    def transform(self, function: Callable[..., Tensor], logp: Flat, *values: Flat) -> Flat:
        """Likewise, one that gives a number for each response."""
        result = torch.empty_like(logp)
        for block in self._blocks:
            result[block.index[block.real]] = function(*block.of(logp, values))[block.real]
        return result

    @cached_property
    def _blocks(self) -> list["_Block"]:
        if not self.is_mostly_blank:
            return [_Block(self, np.arange(len(self.sizes)))]
        return [_Block(self, rows) for rows in by_size(self.sizes)]

    @cached_property
    def _prompt_order(self) -> Tensor:
        return torch.from_numpy(np.concatenate([block.rows for block in self._blocks]).argsort())


class _Block:
    """Some of the prompts, as a rectangle."""

    def __init__(self, all_rows: Rows, rows: Ints) -> None:
        sizes = all_rows.sizes[rows, None]
        columns = np.arange(sizes.max())
        self.rows, self.real = rows, torch.from_numpy(columns < sizes)
        self.index = torch.from_numpy(all_rows.starts[rows, None] + np.minimum(columns, sizes - 1))

    def of(self, logp: Flat, values: Sequence[Flat]) -> list[Tensor]:
        others = (x.take(self.index).where(self.real, 0.0) for x in values)
        return [logp.take(self.index).where(self.real, -math.inf), *others]


def by_size(sizes: Ints) -> list[Ints]:
    """The places in `sizes`, in groups whose largest is less than twice their smallest."""
    bits = np.frexp(sizes)[1]
    return [np.flatnonzero(bits == some) for some in np.unique(bits)]
