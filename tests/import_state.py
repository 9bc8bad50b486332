"""Run as a script: imports the modules it is given, and prints what their own code changed.

What a third party changes as it is imported is not theirs, so those are imported beforehand.
"""

import ast
import atexit
import builtins
import csv
import gc
import importlib
import json
import locale
import logging
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import plotly.io as pio
import torch
import transformers


def state():
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    return {
        "environment": dict(os.environ),
        "folder": Path.cwd(),
        "warnings": (list(warnings.filters), warnings.showwarning, warnings.formatwarning),
        "logging": {
            name: (logger.level, list(logger.handlers))
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and (logger.level or logger.handlers)
        },
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "imports": (list(sys.path), list(sys.meta_path)),
        "hooks": (sys.excepthook, sys.displayhook, sys.stdout, sys.stderr, atexit._ncallbacks()),
        "interpreter": (sys.getrecursionlimit(), gc.isenabled(), threading.active_count()),
        "builtins": dict(vars(builtins)),
        "text": (csv.field_size_limit(), locale.setlocale(locale.LC_ALL)),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "numpy": (np.geterr(), np.get_printoptions()),
        "torch's random stream": torch.get_rng_state().tolist(),
        "torch": (
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            repr(torch._tensor_str.PRINT_OPTS),
            dict(vars(torch.optim.Adam)),
        ),
        "plotly": (pio.renderers.default, pio.templates.default),
        "transformers": transformers.logging.is_progress_bar_enabled(),
    }


def import_third_parties(source):
    for node in ast.parse(source.read_text(encoding="utf-8")).body:
        for inner in ast.walk(node) if isinstance(node, ast.If) else [node]:
            is_import = isinstance(inner, ast.Import | ast.ImportFrom)
            if is_import and "course_lib" not in (line := ast.unparse(inner)):
                exec(line, {})


if __name__ == "__main__":
    modules = json.loads(sys.stdin.read())
    for source in modules.values():
        import_third_parties(Path(source))
    state()  # reading it the first time imports more of torch and plotly
    changes, before = {}, state()
    for module in modules:
        importlib.import_module(module)
        after = state()
        if changed := [name for name in before if before[name] != after[name]]:
            changes[module] = changed
        before = after
    print(json.dumps(changes))
