"""A device that computes on the CPU and is as strict as a GPU, for tests that have none.

Like CUDA, it refuses to mix its tensors with the CPU's or to give them to NumPy, and it runs out
of memory. Like MPS, it has no float64, and takes note of every shape. It says nothing about a
real device's kernels or speed. Its tensors borrow the name of PyTorch's `lazy` device.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._lazy.ts_backend
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from course_lib.hardware.memory import LiveTensors

DEVICE = torch.device("lazy", 0)
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class OnDevice(Tensor):
    held: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["OnDevice"], held: Tensor) -> "OnDevice":
        wrapper = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        wrapper.held = held
        return wrapper

    def __init__(self, held: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("A tensor of the mock GPU was used outside `mock_gpu()`.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone()
        is_weight = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_weight else twin

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OnDevice({self.held!r})"


class MockGPU(TorchDispatchMode):
    """`memory` counts its tensors alone. `shapes` holds each operation with its inputs' shapes."""

    def __init__(self, gib: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gib, self.memory = gib, LiveTensors()
        self.shapes: set[tuple[Any, ...]] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given: list[Tensor] = []
        _mapped(given.append, [args, list(kwargs.values())])
        here = [tensor for tensor in given if not (tensor.is_cpu or tensor.is_meta)]
        wanted = kwargs.get("device")
        lands_here = bool(here) if wanted is None else wanted.type == DEVICE.type
        if not here and not lands_here:
            return func(*args, **kwargs)
        strays = [tensor for tensor in given if tensor.is_cpu and tensor.dim()]
        if strays and here and func not in _COPIES:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
        if wanted is not None:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        options = {name: _mapped(_held, value) for name, value in kwargs.items()}
        result = func(*_mapped(_held, args), **options)
        written = func._schema.arguments[0].alias_info
        if written and written.is_write:
            return None if result is None else args[0]
        if not lands_here:
            return result
        if not func.is_view and func not in _COPIES:
            self.shapes.add((func, *(tuple(tensor.shape) for tensor in given)))
        return _mapped(self._placed, result)

    def _placed(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        self.memory.add(tensor)
        if self.memory.bytes > self.gib * 2**30:
            raise torch.OutOfMemoryError("Mock GPU out of memory.")
        return OnDevice(tensor)


def _mapped(function: Callable[[Tensor], Any], item: Any) -> Any:
    """PyTorch's tree_map does this, at several times the cost of the operation itself."""
    if isinstance(item, list | tuple):
        return type(item)([_mapped(function, part) for part in item])
    return function(item) if isinstance(item, Tensor) else item


def _held(tensor: Tensor) -> Tensor:
    if isinstance(tensor, OnDevice):
        return tensor.held
    # torch.tensor(..., device=...) goes round any mode, and makes a tensor of the real lazy device.
    return tensor if tensor.is_cpu else tensor.cpu()


@functools.cache
def _start_backend() -> None:
    torch._lazy.ts_backend.init()


@contextlib.contextmanager
def mock_gpu(gib: float = math.inf) -> Iterator[MockGPU]:
    _start_backend()
    gpu = MockGPU(gib)
    try:
        with gpu:
            yield gpu
    finally:
        gpu.memory.close()
