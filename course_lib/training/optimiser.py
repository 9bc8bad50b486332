"""The one optimiser: Adam, with a rate that decays along a cosine."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from course_lib.hardware.free_memory import require_room

FINAL_RATE = 0.02  # the share of the learning rate that the cosine decays to


class CosineAdam:
    """torch's own Adam, without the Optimizer class, whose bookkeeping outweighs a table's step.

    Its two averages weigh twice the weights, so they exist only from the first step to `forget`.
    """

    def __init__(self, weights: Iterable[Tensor], peak_rate: float, steps: int) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._peak_rate, self._steps = peak_rate, steps
        self._counts = [weight.new_zeros((), dtype=torch.float32) for weight in self._weights]
        self.forget()

    @property
    def state(self) -> list[Tensor]:
        """The weights and all that Adam remembers of them."""
        averages = [*self._means, *self._squares]
        if not averages:
            zeros = [torch.zeros((), dtype=w.dtype).expand(w.shape) for w in self._weights]
            averages = zeros + zeros
        return [*self._weights, *averages, *self._counts]

    @torch.no_grad()
    def load(self, state: Sequence[Tensor], with_averages: bool) -> None:
        if with_averages:
            self._make_averages()
            pairs = zip(self.state, state, strict=True)
        else:
            self.forget()
            pairs = zip(self._weights, state[: len(self._weights)], strict=True)
        for mine, theirs in pairs:
            mine.copy_(theirs)

    def forget(self) -> None:
        self._means: list[Tensor] = []
        self._squares: list[Tensor] = []
        for count in self._counts:
            count.zero_()

    def _make_averages(self) -> None:
        if self._weights and not self._means:
            require_room(self._weights[0].device, 2 * sum(w.nbytes for w in self._weights))
            self._means, self._squares = (
                [torch.zeros_like(weight) for weight in self._weights] for _ in range(2)
            )

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(loss, self._weights, materialize_grads=True)

    def descend(self, gradients: Sequence[Tensor], step: int) -> None:
        self._make_averages()
        cosine = (1 + math.cos(math.pi * step / self._steps)) / 2
        rate = self._peak_rate * (FINAL_RATE + (1 - FINAL_RATE) * cosine)
        # The fused kernel reads a gradient as if it were laid out like its weight.
        dense = [gradient.contiguous() for gradient in gradients]
        with torch.no_grad():
            adam(
                *(self._weights, dense, self._means, self._squares, [], self._counts),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
