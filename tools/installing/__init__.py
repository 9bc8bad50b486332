"""How start.py sets up .venv. Standard library only, since nothing is installed yet."""

import sys


class SetupError(Exception):
    """Set-up cannot go on. The message says what to do."""


def say(message: str) -> None:
    # Standard output belongs to `course --json`.
    print(message, file=sys.stderr, flush=True)
