"""Which build of PyTorch suits the machine, and installing it."""

import re
import sys
from dataclasses import dataclass

from course_lib import nvidia
from tools.installing import SetupError, pip, say
from tools.installing.environment import Environment

SYSTEM = sys.platform
PYTORCH_INDEX = "https://download.pytorch.org/whl"


@dataclass(frozen=True)
class Build:
    kind: str  # "cpu" or "cuda"
    size: str  # of the download
    label: str = ""  # its name on PyTorch's index; the usual build, from PyPI, has none

    @property
    def index(self) -> str:
        return f"{PYTORCH_INDEX}/{self.label}"

    def __str__(self) -> str:
        return f"{self.kind.upper()} build"


# The usual build is first. Renew these with the pin on torch.
BUILDS = {
    "linux": (Build("cuda", "3 GB"), Build("cpu", "200 MB", "cpu")),
    "win32": (Build("cpu", "120 MB"), Build("cuda", "1.9 GB", "cu130")),
}
ELSEWHERE = (Build("cpu", "110 MB"),)


def builds() -> dict[str, Build]:
    return {build.kind: build for build in BUILDS.get(SYSTEM, ELSEWHERE)}


def pinned_version(environment: Environment) -> str:
    pins = (environment.root / "constraints.txt").read_text(encoding="utf-8")
    if pin := re.search(r"^torch==([\w.]+)", pins, re.MULTILINE):
        return pin[1]
    raise SetupError("constraints.txt has no line `torch==VERSION`. Restore that file.")


def installed_kind(environment: Environment) -> str:
    """The kind of the pinned PyTorch, or "" if absent. Read from a file: importing is slow."""
    for path in environment.installed("torch/version.py"):
        source = path.read_text(encoding="utf-8")
        if re.search(rf"^__version__ = .{re.escape(pinned_version(environment))}\b", source, re.M):
            for kind in ("cuda", "hip", "xpu"):
                if re.search(rf"^{kind}\b.* = ['\"]", source, re.MULTILINE):
                    return kind
            return "cpu"
    return ""


def suited_kind() -> tuple[str, str]:
    """The kind that suits the machine, and the reason as a sentence."""
    if "cuda" not in builds():
        return "cpu", "PyTorch has one build for this system."
    cards = nvidia.cards()
    for card in cards:
        if not nvidia.obstacle(card):
            return "cuda", f"Found an NVIDIA card: {card.name}."
    return "cpu", nvidia.obstacle(cards[0]) if cards else "Found no NVIDIA card."


def install(environment: Environment, kind: str, insist: bool) -> None:
    """Install that kind, or the one that suits. Unless `insist`, the usual build may stand in.

    What is not installed here comes with the course's other packages, as pip finds it.
    """
    version, settings = pinned_version(environment), pip.index_settings(environment)
    if settings:
        say(f"pip has an index of yours ({', '.join(settings)}), so PyTorch comes from there.")
        if not kind:
            return say("That decides its build, and its size: from 110 MB to about 3 GB.")
    if not kind:
        kind, reason = suited_kind()
        say(reason)
    build, usual = builds()[kind], next(iter(builds().values()))
    say(f"Downloading PyTorch {version}, the {build}: about {build.size}.")
    if build == usual and not settings:
        return None
    # === refuses a build with a label, such as +cpu, which == would prefer.
    requirement = f"torch=={version}+{build.label}" if build.label else f"torch==={version}"
    source = [] if settings else ["--index-url", build.index]
    try:
        # --no-deps: what it needs is pinned, and comes with the rest.
        pip.install(environment, ["--no-deps", *source, requirement])
    except pip.Unavailable:
        failure = f"Could not get the {build} from {'your index' if settings else build.index}."
        if insist:
            raise SetupError(f"{failure}\n{_way_to(build, settings)}") from None
        instead = "the one that it has" if settings else f"the usual {usual} (about {usual.size})"
        say(f"{failure}\nDownloading {instead} instead.")
        say(f"To try again later: python start.py torch {kind}")
    return None


def _way_to(build: Build, settings: list[str]) -> str:
    if not settings:
        return "See pip's message above, check that the address can be reached, and run this again."
    if build.label and not any("no-index" in name.lower().replace("_", "-") for name in settings):
        return f"To add PyTorch's, set PIP_EXTRA_INDEX_URL to {build.index} and run this again."
    return f"Add it there, or unset {' and '.join(settings)}. Then run this again."


def report(environment: Environment, was_chosen: bool) -> None:
    """Say what is there, and how to change it if the machine calls for the other kind."""
    kind = installed_kind(environment)
    if not kind:
        return
    say(f"PyTorch {pinned_version(environment)} is installed: the {kind.upper()} build.")
    suited, reason = suited_kind()
    if kind == suited or kind not in builds():
        return
    if kind == "cuda":
        say(f"{reason} For the smaller CPU build: python start.py torch cpu")
    elif not was_chosen:
        say(f"{reason} To use it: python start.py torch cuda")
