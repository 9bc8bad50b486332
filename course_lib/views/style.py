"""One look throughout. The hues are mostly Okabe and Ito's or Paul Tol's colour-blind sets."""

from collections.abc import Sequence

from course_lib.routes.registry import ROUTES

INK = "#7a7a7a"  # legible on both of JupyterLab's themes
GRID = "rgba(128, 128, 128, 0.2)"
FONT = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"

REFERENCE, TARGET = "π_ref", "π*"
GREY, ORANGE, BLUE, GREEN = "#9a9a9a", "#e69f00", "#0072b2", "#009e73"
VERMILION, PURPLE, SKY = "#d55e00", "#cc79a7", "#56b4e9"

_FREE = (PURPLE, SKY, VERMILION, GREEN, BLUE)


def colours(names: Sequence[str]) -> list[str]:
    """π_ref, π* and each route keep their colour everywhere; other names take what is left."""
    reserved = {name: entry.colour for name, entry in ROUTES.items() if entry.colour}
    reserved |= {REFERENCE: GREY, TARGET: ORANGE}
    taken = {reserved.get(name) for name in names}
    free = [colour for colour in _FREE if colour not in taken] or [INK]
    others = [name for name in names if name not in reserved]
    return [reserved.get(name) or free[others.index(name) % len(free)] for name in names]


def nats(value: float) -> str:
    return f"{value:.3f}" if value >= 0.01 or value < 1e-12 else f"{value:.2g}"
