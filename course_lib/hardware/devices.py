"""Where the networks run, and in what precision."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from course_lib.errors import InputError, notify
from course_lib.hardware.free_memory import free_gib
from course_lib.hardware.kernel import empty_cache_after_cells
from course_lib.hardware.self_test import fault_of, teraflops

# Whatever a route sees is here, so routes need no notion of a device and may use float64.
CPU = torch.device("cpu")
# Free memory that each budget needs: the peak in docs/machines.md, and room for the allocator.
NEEDED_GIB = {"laptop": 3.0, "gpu": 6.8}

_full_precision = ContextVar("full_precision", default=False)


@dataclass(frozen=True)
class Survey:
    """What was measured of a device. If its self-test found a `fault`, the figures are 0."""

    fault: str
    free_gib: float
    teraflops: float


@functools.cache  # once, or the budget would shrink as its own models fill the memory
def survey(device: torch.device) -> Survey:
    lowest = torch.float32
    fault = "" if device == CPU else fault_of(device, lowest)
    if not fault and has_bfloat16(device):  # second, since a broken driver cannot even be asked
        lowest = torch.bfloat16
        fault = fault_of(device, lowest)
    if fault:
        return Survey(fault, 0.0, 0.0)
    free = free_gib(device)
    try:
        return Survey("", free, teraflops(device, lowest))
    except torch.OutOfMemoryError:
        return Survey("", free, 0.0)


def gpus() -> list[torch.device]:
    """The GPUs that PyTorch reports, whether or not they work: CUDA's, and then Apple's."""
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = [torch.device("cuda", index) for index in range(cards)]
    return [*found, torch.device("mps")] if torch.backends.mps.is_available() else found


def asked_device() -> torch.device | None:
    asked = os.environ.get("COURSE_DEVICE", "").strip().lower()
    if not asked:
        return None
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", asked):
        raise InputError(f"COURSE_DEVICE must be cpu, mps, cuda or cuda:N, not {asked!r}.")
    if asked == "cpu":
        return CPU
    name, present = "cuda:0" if asked == "cuda" else asked, [*map(str, gpus()), "cpu"]
    if name not in present:
        raise InputError(
            f"COURSE_DEVICE is {asked}, but PyTorch finds only {', '.join(present)} here. Unset "
            "it, or install a PyTorch that is built for that device."
        )
    return torch.device(name)


@dataclass(frozen=True)
class DeviceChoice:
    """`is_notable` if a GPU was passed over, or is used although it failed its self-test."""

    device: torch.device
    why: str
    is_notable: bool = False


def device_choice() -> DeviceChoice:
    """COURSE_DEVICE if it is set; else the first GPU that works and is of use; else the CPU."""
    if asked := asked_device():
        if asked != CPU and (fault := survey(asked).fault):
            why = f"COURSE_DEVICE asks for it, although it failed its self-test ({fault})"
            return DeviceChoice(asked, why, is_notable=True)
        return DeviceChoice(asked, "COURSE_DEVICE asks for it")
    obstacles = []
    for gpu in gpus():
        if not (obstacle := _obstacle(gpu)):
            return DeviceChoice(gpu, "it passed its self-test, and is quicker than the CPU")
        obstacles.append(f"{gpu} {obstacle}")
    if obstacles:
        return DeviceChoice(CPU, "; ".join(obstacles), is_notable=True)
    return DeviceChoice(CPU, "PyTorch finds no GPU")


def _obstacle(gpu: torch.device) -> str:
    found, needed = survey(gpu), NEEDED_GIB["laptop"]
    if found.fault:
        return f"failed its self-test ({found.fault})"
    if found.free_gib < needed and gpu.type != "mps":  # a Mac's CPU has the same memory
        return f"has {found.free_gib:.1f} GiB free, and the course needs {needed:g}"
    if found.teraflops <= survey(CPU).teraflops:
        return "measured no quicker than the CPU"
    return ""


def choose_device() -> torch.device:
    choice = device_choice()
    if choice.is_notable:
        _notify_once(f"The networks run on {choice.device}: {choice.why}.")
    if choice.device != CPU:
        empty_cache_after_cells(choice.device)
    return choice.device


_notify_once = functools.cache(notify)


def has_bfloat16(device: torch.device) -> bool:
    """Does the hardware compute in bfloat16? float16 would need its gradients rescaled.

    Never on a Mac, where PyTorch accepts it also on chips that only emulate it.
    """
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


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
