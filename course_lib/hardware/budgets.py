"""How much work the GPT-2 chapters ask of the machine."""

import os
from dataclasses import dataclass
from typing import TypeVar

from course_lib.errors import InputError
from course_lib.hardware.devices import choose_device

NAMES = ("quick", "laptop", "gpu")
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
    """COURSE_BUDGET if it is set; else "gpu" on a GPU and "laptop" on the CPU."""
    device = choose_device()
    name = os.environ.get("COURSE_BUDGET", "").strip().lower()
    if name and name not in NAMES:
        raise InputError(f"COURSE_BUDGET must be quick, laptop or gpu, not {name!r}.")
    return Budget(name or ("laptop" if device.type == "cpu" else "gpu"), str(device))
