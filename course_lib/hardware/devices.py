"""Where the networks run, and in what precision."""

import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from course_lib.errors import InputError

# Whatever a route sees is here, so routes need no notion of a device and may use float64.
CPU = torch.device("cpu")

_full_precision = ContextVar("full_precision", default=False)


def choose_device() -> torch.device:
    """COURSE_DEVICE if it is set; else CUDA, then Apple's MPS, then the CPU."""
    present = [f"cuda:{i}" for i in range(torch.cuda.device_count() * torch.cuda.is_available())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    asked = os.environ.get("COURSE_DEVICE", "").strip().lower() or present[0]
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", asked):
        raise InputError(f"COURSE_DEVICE must be cpu, mps, cuda or cuda:N, not {asked!r}.")
    name = "cuda:0" if asked == "cuda" else asked
    if name not in present:
        raise InputError(
            f"COURSE_DEVICE is {asked}, but PyTorch finds only {', '.join(present)} here. Unset "
            "it, or install a PyTorch that is built for that device."
        )
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """On a GPU, in hardware. float16 is no substitute: it would need its gradients rescaled."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "mps" and bool(torch.backends.mps.is_macos_or_newer(14, 0))


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Inside this, a world that trains in mixed precision computes in float32."""
    token = _full_precision.set(True)
    try:
        yield
    finally:
        _full_precision.reset(token)


def in_full_precision() -> bool:
    return _full_precision.get()
