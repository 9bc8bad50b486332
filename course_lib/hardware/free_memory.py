"""How much memory is still to be had."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil
import torch

CGROUP = Path("/sys/fs/cgroup")
RESERVE_GIB = 0.25
Chunk = TypeVar("Chunk")


def free_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] / 2**30
    free = min(psutil.virtual_memory().available, _room_in_container())
    if device.type == "mps":  # it shares the main memory, and may take only part of it
        free = min(free, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return free / 2**30


def require_room(device: torch.device, size: float) -> None:
    """Raise MemoryError unless `size` more bytes fit.

    A GPU and Windows refuse what they do not have, and macOS swaps. Linux grants it, and later
    kills the process, which would cost the reader their kernel.
    """
    if device.type != "cpu" or sys.platform != "linux":
        return
    needed = size / 2**30 + RESERVE_GIB
    if (free := free_gib(device)) < needed and free + psutil.swap_memory().free / 2**30 < needed:
        raise MemoryError


def while_there_is_room(chunks: Iterable[Chunk], device: torch.device) -> Iterator[Chunk]:
    """Each chunk, if there is room for twice the most that an earlier one kept.

    Half is for what the chunk keeps, and half for its temporaries and the backward pass's.
    """
    process, most = psutil.Process(), 0
    for chunk in chunks:
        require_room(device, 2 * most)
        before = process.memory_info().rss
        yield chunk
        most = max(most, process.memory_info().rss - before)


def _room_in_container() -> float:
    """A shared JupyterHub, or Docker, may allow far less than the machine has."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # no such file, or a limit of "max"
        limit = int((CGROUP / "memory.max").read_text())
        held = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return limit - int(held["anon"]) - int(held["shmem"])  # cached files can be dropped
    return float("inf")
