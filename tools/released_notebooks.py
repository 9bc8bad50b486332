"""Run a release's notebooks, unchanged, on today's library.

python -m tools.released_notebooks [PYTEST ARGS]

It needs the git history, and is not part of CI. The budget is `quick` unless COURSE_BUDGET is set.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import ROOT
from tools.releases import check_out, releases


def main(pytest_arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for release in releases():
            check_out(release, Path(scratch, release), "notebooks", "solutions", "examples")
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
