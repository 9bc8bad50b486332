"""What a Colab edition's first cell calls, once the package is there without its dependencies.

Notebooks in readers' Drives import `set_up` from here, so its name and arguments must last.
"""

import importlib
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from course_lib.errors import CourseError

# Colab's page is built for its own kernel and widgets, and its torch for its own GPUs.
KEPT = ("torch", "ipykernel", "ipython", "ipywidgets", "anywidget", "plotly", "numpy", "pandas")
UNUSED = ("jupyterlab",)
AGAIN = "Choose Runtime, Restart session, and run this cell first."


def set_up(*, models: bool = False, trl: bool = False) -> None:
    """Install what is missing, lay out the course's files, and go to its notebooks' folder."""
    if wanted := _unmet(models, trl):
        print(f"Installing {', '.join(wanted)}.")
        _install(wanted)
    from IPython.core.getipython import get_ipython  # late, since `course doctor` imports this file

    from course_lib.cli.init import material, write_files  # only now can it be imported

    folder = Path(getattr(get_ipython(), "starting_dir", "."), "course").absolute()
    write_files(folder, material())
    os.chdir(folder / "notebooks")  # the chapters read ../examples
    print(f"Ready. The course's docs and examples are in {folder}.")
    print("Where the course says `python start.py ARGS`, run `!course ARGS` in a cell.")


def _unmet(models: bool, trl: bool) -> list[str]:
    """Any version that Colab has will do, except of the libraries that load and train models."""
    unmet = []
    for needed in map(Requirement, metadata.requires("routes-to-pistar") or ()):
        is_for_models = needed.name in ("transformers", "trl")
        if needed.marker:
            is_used = trl and needed.marker.evaluate({"extra": "trl"})
        else:
            is_used = (models or trl) if is_for_models else needed.name not in UNUSED
        version = installed_version(needed.name)
        if is_used and (version is None or (is_for_models and version not in needed.specifier)):
            unmet.append(f"{needed.name}{needed.specifier}")
    return unmet


def _install(wanted: list[str]) -> None:
    # Replacing what this kernel has imported would need a restart, so pip must find another way.
    imported = _imported()
    if late := imported & {Requirement(line).name for line in wanted}:
        raise CourseError(f"{', '.join(sorted(late))} is too old, and is imported already. {AGAIN}")
    kept = [f"{name}=={has}" for name in {*KEPT, *imported} if (has := installed_version(name))]
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "kept.txt")
        constraints.write_text("\n".join(kept), encoding="utf-8")
        pip = [sys.executable, "-m", "pip", "install", "--no-input", "-c", str(constraints)]
        done = subprocess.run([*pip, *wanted], capture_output=True, text=True, check=False)
    if done.returncode:
        raise CourseError(
            f"pip could not install {', '.join(wanted)} beside the packages that are in use. Did "
            f"other cells run before this one? {AGAIN}\n{done.stdout[-1500:]}{done.stderr[-1500:]}"
        )
    importlib.invalidate_caches()


def _imported() -> set[str]:
    owners = metadata.packages_distributions()
    return {
        canonicalize_name(owner)
        for name, module in list(sys.modules.items())
        if name in owners and getattr(module, "__file__", None)  # not a namespace, like `google`
        for owner in owners[name]
    }


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
