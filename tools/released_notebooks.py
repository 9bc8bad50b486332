"""Run a release's notebooks, unchanged, on today's library.

python -m tools.released_notebooks [PYTEST ARGS]

It needs the git history, and is not part of CI. The budget is `quick` unless COURSE_BUDGET is set.
"""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tools import ROOT

RELEASES = ("79924c2",)


def main(pytest_arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for release in RELEASES:
            archive = ["git", "archive", "--format=zip", release]
            files = subprocess.check_output(
                [*archive, "notebooks", "solutions", "examples"], cwd=ROOT
            )
            zipfile.ZipFile(io.BytesIO(files)).extractall(Path(scratch, release))
        command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "--rootdir", scratch]
        command += [
            "-o",
            f"pythonpath={ROOT.as_posix()!r}",
            "-n",
            "2",
            "--dist",
            "loadfile",
            scratch,
        ]
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        return subprocess.call([*command, *pytest_arguments], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
