"""The one optimiser: Adam, with a rate that decays along a cosine."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

FINAL_RATE = 0.02  # the share of the learning rate that the cosine decays to


class CosineAdam:
    """torch's own Adam, without the Optimizer class, whose bookkeeping outweighs a table's step."""

    def __init__(self, weights: Iterable[Tensor], peak_rate: float, steps: int) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._peak_rate, self._steps = peak_rate, steps
        self._means = [torch.zeros_like(weight) for weight in self._weights]
        self._squares = [torch.zeros_like(weight) for weight in self._weights]
        self._counts = [weight.new_zeros((), dtype=torch.float32) for weight in self._weights]

    @property
    def state(self) -> list[Tensor]:
        """The weights and all that Adam remembers of them, to be read or written in place."""
        return [*self._weights, *self._means, *self._squares, *self._counts]

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(loss, self._weights, materialize_grads=True)

    def descend(self, gradients: Sequence[Tensor], step: int) -> None:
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
