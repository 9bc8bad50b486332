"""A digest of what a user's code does: its instructions, and the values that it reads.

Names of files, line numbers and comments do not count, so the same cell in a new kernel gives the
same digest. A library's code is known by its name, so that a save survives an upgrade.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from course_lib.core import Batch, Comparisons, Reward
from course_lib.core.problem import LearnedReward

_PLAIN = (bool, int, float, complex, str, bytes, type(None), PurePath, np.generic, range)
_WRITING_METHODS = {"append", "extend", "add", "update", "setdefault"}


def digest(value: Any) -> str:
    hashed = hashlib.sha256()
    for part in _parts(value, {}):
        data = part if isinstance(part, bytes) else repr(part).encode()
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()


def is_users(item: Any) -> bool:
    """Was this function or class written by the user, and not installed?"""
    module = getattr(item, "__module__", None) or ""
    package = module.partition(".")[0]
    if package == "course_lib" or package in sys.stdlib_module_names:
        return False
    folders = PurePath(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return not {"site-packages", "dist-packages"} & set(folders)


def methods_of(kind: type) -> dict[str, Any]:
    """The methods that the user wrote, in the class and its bases."""
    written = (base for base in reversed(kind.__mro__) if is_users(base))
    found = {name: value for base in written for name, value in vars(base).items()}
    return {
        name: getattr(value, "__func__", value)  # what a static method wraps
        for name, value in sorted(found.items())
        if not name.startswith(("__", "_abc")) or name == "__call__"
    }


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, re.Pattern):
        yield from (value.pattern, value.flags)
    elif isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().flatten()
        yield from (tuple(value.shape), flat.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (value.shape, value.tobytes())
    elif isinstance(value, set | frozenset):
        yield sorted(digest(item) for item in value)
    elif id(value) in seen:  # one of its own parts
        yield "itself"
    else:
        inside = _inside(value)
        yield len(inside)
        seen[id(value)] = value
        for part in inside:
            yield from _parts(part, seen)
        del seen[id(value)]


def _inside(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and is_users(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _values_read(value)]
    if isinstance(value, Comparisons):
        return [value.chosen, value.rejected]
    if isinstance(value, Batch):
        return [value.prompts, value.tokens, value.mask]
    if isinstance(value, Reward):  # a learned one is rounded differently on each machine
        return [] if isinstance(value, LearnedReward) else [value.score]
    if isinstance(value, type):
        return [methods_of(value)] if is_users(value) else [value.__name__]
    if is_users(type(value)):
        return [type(value), attributes_read(value)]
    if isinstance(value, torch.nn.Module):
        return list(value.state_dict().values())
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):
        return [wrapped]
    name = getattr(value, "__name__", "") if inspect.isroutine(value) else ""
    return ["" if "<locals>" in getattr(value, "__qualname__", "") else name]


def _values_read(function: FunctionType) -> dict[str, Any]:
    """A function's globals and closure, except a counter, log or cache that it updates itself."""
    steps = list(_instructions(function.__code__))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    values = {name: function.__globals__[name] for name in loaded & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return _without_own_state(values, steps, ("STORE_GLOBAL", "STORE_DEREF"))


def attributes_read(item: object) -> dict[str, Any]:
    """An object's attributes, except those that the user's own methods update."""
    methods = (m for m in methods_of(type(item)).values() if isinstance(m, FunctionType))
    steps = [step for method in methods for step in _instructions(method.__code__)]
    return _without_own_state(getattr(item, "__dict__", {}), steps, ("STORE_ATTR",))


def _without_own_state(
    values: dict[str, Any], steps: list[dis.Instruction], stores: tuple[str, ...]
) -> dict[str, Any]:
    stored = {step.argval for step in steps if step.opname in stores}
    fills = any(
        step.opname == "STORE_SUBSCR"
        or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _WRITING_METHODS)
        for step in steps
    )
    return {
        name: value
        for name, value in sorted(values.items())
        if name not in stored and not (fills and isinstance(value, list | dict | set))
    }


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
