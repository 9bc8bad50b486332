"""The releases, and pinning a new one: `python -m tools.releases COMMIT`.

That commit's own library writes tests/stored/COMMIT, which the tests then hold every later one to.
"""

import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tools import ROOT

STORED = ROOT / "tests/stored"


def releases() -> list[str]:
    return sorted(surface.parent.name for surface in STORED.glob("*/surface.json"))


def check_out(commit: str, folder: Path, *paths: str) -> None:
    archive = subprocess.check_output(["git", "archive", "--format=zip", commit, *paths], cwd=ROOT)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)


def pin(commit: str) -> None:
    if (STORED / commit).exists():
        sys.exit(f"{commit} is pinned already.")
    with tempfile.TemporaryDirectory() as scratch:
        check_out(commit, Path(scratch))
        code = f"import runpy; runpy.run_path({__file__!r})['_write']({str(STORED / commit)!r})"
        environment = dict(os.environ, PYTHONPATH=scratch)
        subprocess.run([sys.executable, "-c", code], cwd=scratch, env=environment, check=True)


def _write(name: str) -> None:
    """Runs in the release's checkout, with today's tools and its library."""
    root, folder, today = Path.cwd(), Path(name), Path(__file__).parent
    surface = runpy.run_path(str(today / "surface.py"))["describe"](root)
    folder.mkdir()
    runpy.run_path(str(today / "stored_work.py"))["write"](root, folder)
    parts = (
        f'"{part}": {{\n' + ",\n".join(json.dumps({k: v})[1:-1] for k, v in rows.items()) + "\n}"
        for part, rows in surface.items()
    )  # one line for each name
    (folder / "surface.json").write_text("{" + ",\n".join(parts) + "}\n", encoding="utf-8")


if __name__ == "__main__":
    pin(*sys.argv[1:])
