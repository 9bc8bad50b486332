"""The record of a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from course_lib.exact import Estimate, Measurement


@dataclass(frozen=True)
class Checkpoint(Measurement):
    """A measurement, and what had been spent by then over all prompts."""

    step: int
    samples: int
    reward_calls: int
    seconds: float
    stats: Mapping[str, float]


@dataclass(frozen=True)
class EstimatedCheckpoint(Checkpoint, Estimate):
    """The same, where the measurement comes from samples."""


def checkpoint_of(fields: Mapping[str, Any]) -> Checkpoint:
    return (EstimatedCheckpoint if "draws" in fields else Checkpoint)(**fields)
