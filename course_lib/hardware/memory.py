"""Counting the memory that tensors take, and saying what to do when it runs out."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from course_lib.errors import TrainingError
from course_lib.hardware.kernel import tidy_after_cells

_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "ALLOC_FAILED",  # cuBLAS and cuDNN
    "Invalid buffer size",  # MPS
)

TO_LOWER = "group (batch_size for DPO and rejection), or a model's trained_blocks or max_tokens"


@dataclass
class Peak:
    bytes: int = 0

    @property
    def gib(self) -> float:
        return self.bytes / 2**30


@contextlib.contextmanager
def peak_memory() -> Iterator[Peak]:
    """`with peak_memory() as peak:` gives, in `peak.gib`, the most that tensors held at once.

    It counts every tensor that the block uses, on any device, from its first use until it is
    freed. Python, the libraries and an operation's scratch space come on top.
    """
    live = LiveTensors()
    try:
        with _Counting(live):
            yield live.peak
    finally:
        live.close()


class LiveTensors:
    """The bytes of the tensors that it was shown, each storage once, for as long as they live."""

    def __init__(self) -> None:
        self.bytes, self.peak = 0, Peak()
        self._finalizers: dict[int, weakref.finalize[Any, Any]] = {}

    def add(self, item: Any) -> None:
        if isinstance(item, list | tuple):
            for part in item:
                self.add(part)
        elif isinstance(item, torch.Tensor) and item.layout == torch.strided and _has_storage(item):
            storage = item.untyped_storage()
            key, size = id(storage), storage.nbytes()
            if key not in self._finalizers:
                self.bytes += size
                self.peak.bytes = max(self.peak.bytes, self.bytes)
                self._finalizers[key] = weakref.finalize(storage, self._release, key, size)

    def close(self) -> None:
        for finalizer in list(self._finalizers.values()):
            finalizer.detach()

    def _release(self, key: int, size: int) -> None:
        self.bytes -= size
        del self._finalizers[key]


def _has_storage(tensor: torch.Tensor) -> bool:
    """Asking a lazy device's tensor for the storage that it lacks crashes the process."""
    return tensor.device.type != "lazy"


class _Counting(TorchDispatchMode):
    def __init__(self, live: LiveTensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._live = live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._live.add([args, result])
        return result


class OutOfMemory(TrainingError):
    """An allocation failed, or was about to."""


@contextlib.contextmanager
def explaining_memory(settings: str) -> Iterator[None]:
    """Turn a failed allocation into a message that names the `settings` to lower.

    Where these nest, the outermost message wins, since its settings are those that the user gave.
    """
    try:
        yield
    except (MemoryError, RuntimeError, OutOfMemory) as error:
        of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError | OutOfMemory)
        if not of_memory and not any(sign in str(error) for sign in _SIGNS):
            raise
        tidy_after_cells()
        raise OutOfMemory(
            f"Out of memory. Lower {settings}, and run it again. To make room, `del` the runs that "
            "you are done with, and shut down other notebooks' kernels. On a GPU, "
            "COURSE_BUDGET=laptop makes everything smaller, and COURSE_DEVICE=cpu uses main memory."
        ) from None
