"""The course's public surface as plain data, and what would break a program written against it.

It uses only public names and argparse, so that it can describe any release.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from course_lib.audit import audit_loss
from course_lib.cli.main import build_parser, main
from course_lib.exact import EstimatedTarget
from course_lib.routes import RLOO
from course_lib.training import Run
from course_lib.worlds import toy_world

LOSS = """
def loss(logp, ref_logp, reward, beta):
    logp, ref_logp = logp.sum(-1), ref_logp.sum(-1)
    return ((reward - beta * (logp - ref_logp)).detach() * logp).mean()
"""
COMMANDS = (
    "target",
    "race --route rloo --steps 2",
    "beta",
    "read pairs.csv",
    "audit loss.py:loss",
    "init course",
    "grade course/exercises/00_start_here.ipynb",
    "doctor",
)
Parameters = list[list[Any]]  # each a name, a kind, and its default if it has one


def describe(root: Path) -> dict[str, Any]:
    """The surface of the library that is imported, whose checkout is `root`."""
    return {"names": dict(_names(root)), "flags": dict(_flags()), "keys": dict(_keys())}


def breaks(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name, parameters in old["names"].items():
        if name not in new["names"]:
            yield f"{name} is gone"
        elif parameters is not None:
            changes = _changed_arguments(parameters, new["names"][name] or [])
            yield from (f"{name}: {change}" for change in changes)
    for part in ("flags", "keys"):
        for command, words in old[part].items():
            lost = sorted(set(words) - set(new[part].get(command, ())))
            yield from (f"course {command}: {word} is gone" for word in lost)


def _changed_arguments(old: Parameters, new: Parameters) -> Iterator[str]:
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(new)}
    for place, (name, kind, *default) in enumerate(old):
        if name not in now:
            yield f"the argument {name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            yield f"the argument {name} has moved"
        elif default and now[name][2] != default:
            yield f"the default of {name} has changed"
    known = {name for name, *_ in old}
    for name, (_, kind, default) in now.items():
        if name not in known and not default and not kind.startswith("VAR_"):
            yield f"the new argument {name} has no default"


def _names(root: Path) -> Iterator[tuple[str, Parameters | None]]:
    """A member of a public class is public if the docs name it."""
    docs = " ".join(page.read_text(encoding="utf-8") for page in root.glob("docs/*.md"))
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", docs))))
    library, examples = (root / "docs/library.md").read_text(encoding="utf-8"), _examples()
    for module in map(importlib.import_module, re.findall(r"^## (course_lib\.\w+)", library, re.M)):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, _parameters(item)
            if not inspect.isclass(item):
                continue
            members = {*dir(item), *getattr(examples.get(item), "__dict__", ())}
            for base in item.__mro__:
                members |= set(inspect.get_annotations(base))
            for member in sorted(members & documented):
                if not member.startswith("_"):
                    yield f"{path}.{member}", _parameters(getattr(item, member, None))


def _examples() -> dict[type, object]:
    """Instances of public classes, for the attributes that only an instance has."""
    world, scope = toy_world(), dict[str, Any]()
    exec(LOSS, scope)
    run, estimated = Run(RLOO(), world), EstimatedTarget(world, 1, samples=2, reference_samples=2)
    made = (run, run.target, estimated, audit_loss(scope["loss"], world))
    return {type(item): item for item in made}


def _parameters(item: Any) -> Parameters | None:
    try:
        parameters = inspect.signature(item).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name] if p.default is p.empty else [p.name, p.kind.name, _plain(p.default)]
        for p in parameters
    ]


def _plain(default: object) -> str:
    return repr(default) if isinstance(default, int | float | str | tuple | None) else "an object"


def _flags() -> Iterator[tuple[str, list[str]]]:
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield name, [w for a in parser._actions for w in a.option_strings or [str(a.metavar)]]


def _keys() -> Iterator[tuple[str, list[str]]]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("loss.py").write_text(LOSS, encoding="utf-8")
        Path("pairs.csv").write_text("prompt,chosen,rejected\na,b,c\n", encoding="utf-8")
        for command in COMMANDS:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                main([*command.split(), "--json"])
            yield command, sorted(set(_paths(json.loads(printed.getvalue()))))


def _paths(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
