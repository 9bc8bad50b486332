"""Inputs for the checks, and what several solutions share. Random inputs repeat on every call."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from course_lib.maths.tokens import without_padding as real

__all__ = ["Draw", "draws", "floats", "floats32", "picked", "real", "redrawn"]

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
_ROUND = ContextVar("round", default=0)


def floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def floats32(values: Any) -> Tensor:
    """For the cases on which float32 overflows or rounds, and float64 would hide it."""
    return torch.tensor(values, dtype=torch.float32)


def picked(table: Tensor, tokens: Tensor) -> Tensor:
    return table.gather(-1, tokens[..., None])[..., 0]


@contextlib.contextmanager
def redrawn(round_: int) -> Iterator[None]:
    """Inside this, every exercise's cases have other random numbers. Round 0 is the usual one."""
    token = _ROUND.set(round_)
    try:
        yield
    finally:
        _ROUND.reset(token)


class Draw:
    def __init__(self, shape: tuple[int, ...], seed: int, scale: int = 1) -> None:
        self.shape, self._scale = shape, scale
        self._generator = torch.Generator().manual_seed(seed + 1000 * _ROUND.get())

    def normal(self, *more_axes: int) -> Tensor:
        size = (*self.shape, *more_axes)
        drawn = torch.randn(size, generator=self._generator, dtype=torch.float64)
        return (self._scale * drawn).round(decimals=2)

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


def draws(axes: int, least: int = 1, wide: bool = False) -> Iterator[Draw]:
    """With two axes or three, of which the second has at least `least` entries.

    If `wide`, one more has large numbers, to expose a clamp that the exercise did not ask for.
    """
    shapes = dict.fromkeys(shape[:axes] for shape in SHAPES if shape[1] >= least)
    yield from (Draw(shape, seed) for seed, shape in enumerate(shapes))
    if wide:
        yield Draw((3, 4, 3)[:axes], len(shapes), scale=12)
