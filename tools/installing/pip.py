"""Running the pip in .venv, and saying why it failed."""

import os
import re
import subprocess

from tools.installing import SetupError, say
from tools.installing.environment import Environment
from tools.installing.windows import SHORTEN_OR_ENABLE

INDEX_SETTINGS = ("index-url", "pypi-url", "extra-index-url", "find-links", "no-index")
OFF = ("", "0", "f", "false", "n", "no", "off")
WRITING = "Installing collected packages"
NETWORK_TROUBLE = (
    "connection broken",
    "connectionerror",
    "connection refused",
    "connection interrupted",
    "name resolution",
    "proxyerror",
    "sslerror",
    "timed out",
)


class Unavailable(SetupError):
    """pip could not get the packages, and changed nothing."""


def index_settings(environment: Environment) -> list[str]:
    """The user's settings of where pip looks. Names only: an address may hold a password."""
    with _start(environment, ["config", "list"]) as pip:
        listing = pip.communicate()[0]
    if pip.returncode:
        raise SetupError(f"{listing}\npip could not read its settings: see above.")
    in_force = {}
    for section in ("global", "install", ":env:"):  # each overrides the one before
        for name, value in re.findall(rf"^{section}\.([\w-]+)=.(.+).$", listing, re.MULTILINE):
            variable = "PIP_" + name.upper().replace("-", "_")
            in_force[name] = (variable if section == ":env:" else f"{section}.{name}", value)
    found = (in_force[name] for name in INDEX_SETTINGS if name in in_force)
    return [spelling for spelling, value in found if value.lower() not in OFF]


def install(environment: Environment, arguments: list[str]) -> None:
    log = ""
    options = ["--disable-pip-version-check", "--retries", "2"]
    with _start(environment, ["install", *options, *arguments]) as pip:
        try:
            for line in pip.stdout or ():
                log += line.lower()
                if line.startswith(WRITING):  # until now, an environment that worked still works
                    environment.unfinished.touch()
                if not line.startswith("Requirement already satisfied"):
                    say(line.rstrip())
        except BaseException:
            pip.kill()  # or it might go on writing, into a .venv that has been put back
            pip.wait()
            raise
    environment.fix_path_file()
    if not pip.returncode:
        environment.unfinished.unlink(missing_ok=True)
    elif "no space left" in log or "not enough space on the disk" in log:
        raise SetupError("The disk is full. Free some space (8 GB is enough), then run this again.")
    elif "winerror 206" in log:
        raise SetupError(f"A path is longer than Windows allows: see above.\n{SHORTEN_OR_ENABLE}")
    elif environment.unfinished.exists():
        raise SetupError("pip failed while writing the packages. Fix what it reports above first.")
    elif any(sign in log for sign in NETWORK_TROUBLE):
        raise Unavailable(
            "Could not download the packages. Check the network connection (behind a proxy,\n"
            "set HTTPS_PROXY), then run this again."
        )
    else:
        raise Unavailable("pip could not get the packages: see above, and docs/troubleshooting.md.")


def _start(environment: Environment, arguments: list[str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [str(environment.python), "-P", "-m", "pip", *arguments],
        cwd=environment.root,
        # Its output is read, so it may not be silenced.
        env=dict(os.environ, PIP_QUIET="0", PYTHONIOENCODING="utf-8"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
