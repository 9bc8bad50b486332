"""Inputs for the checks, and what several solutions share. Random inputs repeat on every call."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from course_lib.maths.tokens import without_padding as real

__all__ = ["Draw", "draws", "floats", "floats32", "picked", "real"]

# Small ones make a failure easy to read. Equal axes let a wrong broadcast run, and so be named.
# Unequal ones keep work along the wrong axis from passing.
SHAPES = (
    (1, 1, 1),
    (1, 2, 1),
    (1, 1, 2),
    (2, 1, 1),
    (1, 1, 3),
    (1, 2, 2),
    (1, 3, 2),
    (2, 2, 2),
    (2, 3, 4),
    (3, 5, 2),
    (4, 2, 7),
)
Choice = TypeVar("Choice")


def floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def floats32(values: Any) -> Tensor:
    """For the cases on which float32 overflows or rounds, and float64 would hide it."""
    return torch.tensor(values, dtype=torch.float32)


def picked(table: Tensor, tokens: Tensor) -> Tensor:
    return table.gather(-1, tokens[..., None])[..., 0]


class Draw:
    def __init__(self, shape: tuple[int, ...], seed: int) -> None:
        self.shape = shape
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *more_axes: int) -> Tensor:
        size = (*self.shape, *more_axes)
        return torch.randn(size, generator=self._generator, dtype=torch.float64).round(decimals=2)

    def per_row(self) -> Tensor:
        """One number for each row along the last axis."""
        return self.normal()[..., 0].clone()

    def logp(self) -> Tensor:
        """A distribution along the last axis."""
        return (2 * self.normal()).log_softmax(-1)

    def token_logp(self) -> Tensor:
        """Of separate tokens, so they need not add up to anything."""
        return -self.normal().abs() - 0.1

    def integers(self, low: int, high: int) -> Tensor:
        return torch.randint(low, high, self.shape, generator=self._generator)

    def choice(self, *options: Choice) -> Choice:
        return options[int(torch.randint(len(options), (), generator=self._generator))]

    def mask(self) -> Tensor:
        """At least one real token in a row, and then padding."""
        longest = self.shape[-1]
        return (torch.arange(longest) < self.integers(1, longest + 1)[..., :1]).double()


def draws(axes: int, least: int = 1) -> Iterator[Draw]:
    """With two axes or three, of which the second has at least `least` entries."""
    shapes = dict.fromkeys(shape[:axes] for shape in SHAPES if shape[1] >= least)
    return (Draw(shape, seed) for seed, shape in enumerate(shapes))
