"""`course doctor`. Nothing heavy is imported at the top, since any of it may be what is broken."""

import os
import platform
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from course_lib.cli.output import print_json, print_table
from course_lib.errors import InputError

REINSTALL = "Delete .venv and run `python start.py` again (with conda: `conda env update`)."


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    mend: str = ""


def run(arguments: Namespace) -> int:
    findings = [_python(), *_packages(), *_torch_and_models()]
    healthy = all(finding.status != "problem" for finding in findings)
    if arguments.json:
        print_json({"ok": healthy, "checks": [asdict(finding) for finding in findings]})
    else:
        title = "Ready for the course." if healthy else "Something needs mending."
        print_table(title, ["", "status", "found", "what to do"], map(astuple, findings))
    return 0 if healthy else 1


def _python() -> Finding:
    system = f"{platform.system()} {platform.machine()}"
    return Finding("python", "ok", f"{platform.python_version()} on {system}, in {sys.prefix}")


def _packages() -> Iterator[Finding]:
    try:
        requirements = [Requirement(line) for line in metadata.requires("routes-to-pistar") or ()]
    except metadata.PackageNotFoundError:
        mend = "Run `python start.py`, or see docs/setup.md for conda."
        yield Finding("routes-to-pistar", "problem", "not installed", mend)
        return
    for needed in (requirement for requirement in requirements if requirement.marker is None):
        try:
            version = metadata.version(needed.name)
        except metadata.PackageNotFoundError:
            yield Finding(needed.name, "problem", "not installed", REINSTALL)
            continue
        if needed.specifier.contains(version, prereleases=True):
            yield Finding(needed.name, "ok", version)
        else:
            yield Finding(needed.name, "problem", f"{version}, not {needed.specifier}", REINSTALL)


def _torch_and_models() -> Iterator[Finding]:
    try:
        import torch

        from course_lib.hardware import budget
        from course_lib.worlds import pretrained, sentiment

        cached = {name: pretrained.is_cached(name) for name in pretrained.MEGABYTES}
    except Exception as error:  # a broken binary install fails in many ways
        yield Finding("imports", "problem", f"{type(error).__name__}: {error}", REINSTALL)
        return
    try:
        plan = budget()
        yield Finding("device", "ok", f"{plan.device}; {torch.get_num_threads()} CPU threads")
        yield Finding("budget", "ok", plan.name)
        if plan.name != "gpu":
            del cached[pretrained.LARGER_MODEL]
    except InputError as error:
        yield Finding("device", "problem", str(error), "Change or unset that variable.")
    for name, present in cached.items():
        if present:
            yield Finding(name, "ok", "in the cache")
        else:
            size = pretrained.MEGABYTES[name]
            larger = name == pretrained.LARGER_MODEL
            fetcher = "Chapter 12" if larger else "`course target --task gpt2`"
            mend = f"Only for GPT-2. {fetcher} fetches it ({size} MB)."
            yield Finding(name, "note", "not downloaded", mend)
    yield _cache(sentiment.cache_folder())


def _cache(folder: Path) -> Finding:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if existing.is_dir() and os.access(existing, os.W_OK):
        return Finding("reward cache", "ok", str(folder))
    mend = "Set COURSE_CACHE to a writable folder, or GPT-2's rewards are scored on every start."
    return Finding("reward cache", "note", f"{folder} is not writable", mend)
