"""Makes IPython free what the reader has deleted, and keep work that was interrupted.

Left alone, it remembers each cell's last value, and every variable on the way to the last error.
"""

import asyncio
import contextlib
import ctypes
import re
import sys
import weakref
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from course_lib.errors import CourseError, show_as

INTERRUPTS = (KeyboardInterrupt, asyncio.CancelledError)  # the second in a cell that awaits
_LIBRARY = Path(__file__).parent.parent
_large: weakref.WeakSet[Any] = weakref.WeakSet()
_gpus: set[torch.device] = set()


def remember_weakly(large: object) -> None:
    """`Out` will refer to it without keeping it alive."""
    _large.add(large)
    tidy_after_cells()


def empty_cache_after_cells(gpu: torch.device) -> None:
    """PyTorch keeps a GPU's freed memory for itself, where no other notebook can have it."""
    _gpus.add(gpu)
    tidy_after_cells()


def tidy_after_cells() -> None:
    """Outside IPython it does nothing."""
    shell = _shell()
    if shell is not None and _tidy not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _tidy)


def explain_interrupt(
    interrupt: BaseException, message: str, work: object, spare_name: str
) -> None:
    """Have IPython show `message` in place of the interrupt's traceback, and keep `work`.

    `{name}` in the message is the reader's name for the work. A line such as `run = Run(…).train()`
    is interrupted before it gives one, and then the work gets `spare_name`.
    """
    shell = _shell()
    if shell is None:
        return
    names = (key for key, value in shell.user_ns.items() if value is work and not _is_history(key))
    name = next(names, spare_name)
    shell.user_ns[name] = work
    show_as(interrupt, message.replace("{name}", name))


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _tidy(cell: Any) -> None:
    error = getattr(cell, "error_in_exec", None)
    # Any other error may be a bug, which %debug needs the whole traceback for.
    if isinstance(error, (CourseError, *INTERRUPTS)) and _cut(error.__traceback__):
        error.__cause__ = error.__context__ = None
    if _large and (shell := _shell()) is not None:
        _weaken_history(shell)
    _hand_back_freed_memory()


def _hand_back_freed_memory() -> None:
    if sys.platform == "linux":  # glibc keeps it too; other C libraries have no such call
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)
    for gpu in _gpus:
        with contextlib.suppress(RuntimeError):  # a broken GPU has said so in the cell already
            torch.get_device_module(gpu).empty_cache()


def _cut(trace: TracebackType | None) -> bool:
    """End a traceback, which has been shown by now, where it enters the library."""
    while trace is not None and trace.tb_next is not None:
        if Path(trace.tb_next.tb_frame.f_code.co_filename).is_relative_to(_LIBRARY):
            trace.tb_next = None
            return True
        trace = trace.tb_next
    return False


def _weaken_history(shell: Any) -> None:
    large = set(map(id, _large))
    named = {id(value) for name, value in shell.user_ns.items() if not _is_history(name)}
    outputs = shell.history_manager.output_hist
    for place in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook), outputs):
        for key, value in list(place.items()):
            # One that has no name stays in _, __ and ___, where the reader can still pick it up.
            is_only_way = key in ("_", "__", "___") and id(value) not in named
            if id(value) in large and _is_history(key) and not is_only_way:
                place[key] = weakref.proxy(value)


def _is_history(key: object) -> bool:
    return bool(re.fullmatch(r"_{1,3}|_?\d+", str(key)))
