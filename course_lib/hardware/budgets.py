"""How much work the GPT-2 chapters ask of the machine."""

import os
from dataclasses import dataclass
from typing import TypeVar

import torch

from course_lib.errors import InputError
from course_lib.hardware.devices import CPU, NEEDED_GIB, choose_device, survey

NAMES = ("quick", "laptop", "gpu")
# Enough to finish chapter 12 sooner than `laptop` does on two cores. docs/machines.md has the sum.
NEEDED_TERAFLOPS = 20.0
Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Budget:
    """`name` is "quick" (a few steps, to show that the code runs), "laptop" or "gpu"."""

    name: str
    device: str

    def pick(self, *, quick: Choice, laptop: Choice, gpu: Choice | None = None) -> Choice:
        """The value for this budget. A GPU takes the laptop's unless it has its own."""
        if self.name == "quick":
            return quick
        return gpu if self.name == "gpu" and gpu is not None else laptop

    def __repr__(self) -> str:
        return f"<the {self.name} budget, on {self.device}>"


def budget() -> Budget:
    """COURSE_BUDGET if it is set; else "gpu" on a GPU with the memory and speed, else "laptop"."""
    device = choose_device()
    return Budget(budget_choice(device)[0], str(device))


def budget_choice(device: torch.device) -> tuple[str, str]:
    """The budget's name, and why."""
    if name := os.environ.get("COURSE_BUDGET", "").strip().lower():
        if name not in NAMES:
            raise InputError(f"COURSE_BUDGET must be quick, laptop or gpu, not {name!r}.")
        return name, "COURSE_BUDGET asks for it"
    if device == CPU:
        return "laptop", "it is the one for a CPU"
    found = survey(device)
    if found.fault:
        return "laptop", f"{device} could not be measured"
    suits = found.free_gib >= NEEDED_GIB["gpu"] and found.teraflops >= NEEDED_TERAFLOPS
    why = (
        f"{device} has {found.free_gib:.1f} GiB free and ran at {found.teraflops:.1f} TFLOP/s; "
        f"the gpu budget needs {NEEDED_GIB['gpu']:g} GiB and {NEEDED_TERAFLOPS:g} TFLOP/s"
    )
    return "gpu" if suits else "laptop", why
