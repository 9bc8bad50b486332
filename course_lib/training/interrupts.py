"""Ctrl-C between steps, so that a run that is continued is the run it would have been."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[list[bool]]:
    """Yields a list that fills on Ctrl-C, which takes effect on leaving. A second acts at once."""
    asked: list[bool] = []
    handler: Any = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not _interrupts(handler):
        yield asked
        return

    def note(*_: object) -> None:
        asked.append(True)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, handler)
    if asked:
        handler(signal.SIGINT, None)


def _interrupts(handler: Any) -> bool:
    """Python's own handler, or the one with which Jupyter cancels a cell that has an `await`."""
    from_jupyter = str(getattr(handler, "__module__", "")).startswith("ipykernel")
    return from_jupyter or handler is signal.default_int_handler
