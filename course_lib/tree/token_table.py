"""A number for each token of each response, stored without padding."""

from functools import cached_property

import numpy as np

from course_lib.core.ragged import is_mostly_padding
from course_lib.core.shapes import Floats, Ints
from course_lib.errors import InputError

MAX_PADDED = 50_000_000  # tokens in one batch, where most of them are padding


class TokenTable:
    """`values` holds one response after another. No length is 0."""

    def __init__(self, values: np.ndarray, lengths: Ints, padding: int) -> None:
        self.values, self.lengths, self._padding = values, lengths, padding
        self.starts: Ints = lengths.cumsum() - lengths
        self._depth = int(lengths.max())
        # A padded copy is quicker to look up, so one is kept where it costs little.
        self._keeps_padded = not is_mostly_padding(len(lengths) * self._depth, len(values))

    def take(self, index: Ints, depth: int) -> np.ndarray:
        """These responses, padded on the right to `depth` tokens."""
        if self._keeps_padded and depth == self._depth:
            return self._padded.take(index, axis=0)
        if index.size * depth > MAX_PADDED and depth > 4 * self.lengths[index].mean():
            raise InputError(
                f"Too large to pad: {index.size:,} responses × the longest one's {depth:,} tokens "
                f"is past the limit of {MAX_PADDED:,}. Use fewer responses at once, or shorten it."
            )
        return self._gather(index, depth)

    def products(self, factors: Floats) -> Floats:
        """For each response, the product of the factors that its values point to.

        The padding must point to 1.
        """
        if self._keeps_padded:
            return factors.take(self._by_position).prod(0)
        return np.multiply.reduceat(factors.take(self.values), self.starts)

    def _gather(self, index: Ints, depth: int) -> np.ndarray:
        positions = np.arange(depth)
        found = self.values.take(self.starts[index][..., None] + positions, mode="clip")
        found[positions >= self.lengths[index][..., None]] = self._padding
        return found

    @cached_property
    def _padded(self) -> np.ndarray:
        return self._gather(np.arange(len(self.lengths)), self._depth)

    @cached_property
    def _by_position(self) -> np.ndarray:
        return np.ascontiguousarray(self._padded.T)
