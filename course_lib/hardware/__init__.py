"""The machine: which device to use, how much work it can take, and how much memory that needs."""

from course_lib.hardware.budgets import Budget, budget
from course_lib.hardware.devices import full_precision
from course_lib.hardware.memory import peak_memory

__all__ = ["Budget", "budget", "full_precision", "peak_memory"]
