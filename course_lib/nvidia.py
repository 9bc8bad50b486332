"""NVIDIA cards as their driver lists them, and whether the pinned CUDA build can use them.

Standard library only: start.py asks before anything is installed.
"""

import platform
import re
import shutil
import subprocess
from dataclasses import dataclass

# What PyTorch 2.13.0's build for CUDA 13.0 needs. Renew these with the pin on torch.
OLDEST_CAPABILITY = (8, 0) if platform.machine() == "aarch64" else (7, 5)
OLDEST_DRIVER = 580

PATIENCE_SECONDS = 10.0

GET_CUDA_BUILD = (
    "Run `python start.py torch cuda` in the course's folder; docs/setup.md has the way for conda "
    "and for the package."
)


@dataclass(frozen=True)
class Card:
    name: str
    driver: tuple[int, ...]  # its version; empty if not reported
    capability: tuple[int, ...]  # (major, minor); empty if not reported


def cards() -> list[Card]:
    """Empty if nvidia-smi is missing, fails, or does not answer in time."""
    try:
        # An old nvidia-smi refuses the whole query if it names compute_cap.
        rows = _query("name", "driver_version", "compute_cap") or [
            [*row, ""] for row in _query("name", "driver_version")
        ]
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [Card(name, _version(driver), _version(capability)) for name, driver, capability in rows]


def obstacle(card: Card) -> str:
    """Why the pinned CUDA build cannot use this card, or "" if nothing is known against it."""
    if card.capability and card.capability < OLDEST_CAPABILITY:
        return (
            f"The {card.name} has compute capability {_dotted(card.capability)} and the course's "
            f"CUDA build of PyTorch needs {_dotted(OLDEST_CAPABILITY)} or more, so use the CPU."
        )
    if card.driver and card.driver[0] < OLDEST_DRIVER:
        provided = ""
        if not card.capability:
            provided = f" if the card has compute capability {_dotted(OLDEST_CAPABILITY)} or more"
        return (
            f"The {card.name} has driver version {card.driver[0]} and the course's CUDA build of "
            f"PyTorch needs {OLDEST_DRIVER} or later, so update NVIDIA's driver{provided}."
        )
    return ""


def _query(*fields: str) -> list[list[str]]:
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    child = subprocess.Popen(
        [program, "--query-gpu=" + ",".join(fields), "--format=csv,noheader"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        errors="replace",
    )
    try:
        output, _ = child.communicate(timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()  # and no wait, as `subprocess.run` would: one stuck in the driver never ends
        raise
    if child.returncode:
        return []
    rows = [line.rsplit(",", len(fields) - 1) for line in output.splitlines()]
    return [[value.strip() for value in row] for row in rows if len(row) == len(fields)]


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("."))) if re.fullmatch(r"\d+(\.\d+)*", text) else ()


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
