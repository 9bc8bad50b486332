"""The one optimiser: torch's Adam on a cosine schedule, and its state as a saved run holds it."""

import inspect
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from course_lib.hardware.free_memory import require_room

FINAL_RATE = 0.02  # the share of the learning rate that the cosine decays to
_SAVED = ("exp_avg", "exp_avg_sq", "step")  # Adam's state, in the order of a saved run


class _Adam(torch.optim.Adam):
    """Without the decorators for torch.compile and the profiler, which slow the toy by a third."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))
    step.hooked = True  # or torch puts the profiler's back


class CosineAdam:
    """Adam's averages weigh twice the weights, so they last from the first step to `forget`."""

    def __init__(self, weights: Iterable[Tensor], peak_rate: float, steps: int) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._adam = _Adam([{"params": self._weights, "initial_lr": peak_rate}], fused=True)
        self._schedule: LambdaLR | None = None
        # In closed form, since CosineAnnealingLR's recursion cannot start at a restored step.
        self._share_at = lambda step: (
            FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * step / steps)) / 2
        )

    @property
    def state(self) -> list[Tensor]:
        """The weights, and then each part of Adam's state for all of them."""
        states = [self._adam.state.get(weight) or _blank(weight) for weight in self._weights]
        return [*self._weights, *(state[part] for part in _SAVED for state in states)]

    @torch.no_grad()
    def load(self, state: Sequence[Tensor], with_averages: bool) -> None:
        self.forget()
        if with_averages:
            self._take_averages(state)
        for weight, values in zip(self._weights, state, strict=False):
            weight.copy_(values)

    def forget(self) -> None:
        self._adam.state.clear()
        self._schedule = None

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(loss, self._weights, materialize_grads=True)

    def descend(self, gradients: Sequence[Tensor], step: int) -> None:
        """One update, at the rate of `step`. A step may have several."""
        if not self._adam.state:  # Adam would keep half of them if memory ran out on the way
            self._take_averages(self.state)
        if self._schedule is None:
            self._schedule = LambdaLR(self._adam, self._share_at, last_epoch=step - 1)
        while self._schedule.last_epoch < step:
            self._schedule.step()
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient.contiguous()  # the fused kernel assumes the weight's layout
        self._adam.step()
        for weight in self._weights:
            weight.grad = None

    def _take_averages(self, state: Sequence[Tensor]) -> None:
        require_room(self._weights[0].device, 2 * sum(weight.nbytes for weight in self._weights))
        states, count = {}, len(self._weights)
        for i, weight in enumerate(self._weights):
            parts = zip(_SAVED, state[count + i :: count], strict=True)
            states[weight] = {name: x.to(weight.device, copy=True) for name, x in parts}
        self._adam.state.update(states)


def _blank(weight: Tensor) -> dict[str, Tensor]:
    """Adam's state before its first step. Expanded zeros take no room, in memory or in a file."""
    zeros = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
    return {"exp_avg": zeros, "exp_avg_sq": zeros, "step": torch.zeros((), dtype=torch.float32)}
