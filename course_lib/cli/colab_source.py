"""Where a Colab edition installs the course from."""

import json
import re
import subprocess
import zipfile
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from course_lib.errors import InputError, notify
from course_lib.files import read_bytes

ARCHIVES = (".whl", ".zip", ".tar.gz")
LARGEST_WHEEL = 200_000_000
# Colab has no SSH key. These hosts serve each repository at the same path over HTTPS.
_OVER_SSH = re.compile(
    r"(?:ssh://)?git@(github\.com|gitlab\.com|codeberg\.org|bitbucket\.org)[:/](?!\d+/)(.+)"
)


@dataclass(frozen=True)
class Source:
    for_pip: str
    wheel: bytes = field(default=b"", repr=False)  # if so, the reader uploads it under that name


def given_source(text: str) -> Source:
    if address := _web_address(text):
        if re.match(r"(git\+)?https?://[^/]*@", text):
            notify("The user name and password in --source are left out of the notebooks.")
        return Source(address)
    if text.endswith(".whl") and "://" not in text:
        return _wheel(Path(text))
    raise InputError(
        "--source must be the http(s) address of the repository or of a wheel, or the path of a "
        ".whl file. Colab cannot reach a folder on this computer, and has no SSH key."
    )


def known_source(root: Path) -> Source | None:
    """The remote of the clone at `root`, or else where the package was installed from."""
    if not (root / ".git").exists():
        return _origin_of_package()
    address = _web_address(_git(root, "ls-remote", "--get-url").partition("?")[0])
    # The last commit that is both here and there, so that the library suits these notebooks.
    commit = _git(root, "merge-base", "HEAD", "@{upstream}")
    return Source(f"{address}@{commit}" if commit else address) if address else None


def _origin_of_package() -> Source | None:
    try:
        record = metadata.distribution("routes-to-pistar").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    origin = json.loads(record or "{}")
    url = origin.get("url", "").partition("?")[0]  # a query may hold a token
    if url.startswith("file:") and url.endswith(".whl"):
        wheel = Path(url2pathname(urlsplit(url).path))
        return _wheel(wheel) if wheel.is_file() else None
    address, commit = _web_address(url), origin.get("vcs_info", {}).get("commit_id")
    return Source(f"{address}@{commit}" if commit else address) if address else None


def _web_address(text: str) -> str | None:
    """The address in the form that pip takes, without credentials."""
    url = text.removeprefix("git+")
    if over_ssh := _OVER_SSH.fullmatch(url):
        url = f"https://{over_ssh[1]}/{over_ssh[2]}"
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        return None
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return url if parts.path.endswith(ARCHIVES) else f"git+{url}"


def _wheel(path: Path) -> Source:
    content = read_bytes(path, LARGEST_WHEEL)
    # pip reads a wheel's name, and refuses one that a browser has changed to "… (1).whl".
    if not re.fullmatch(r"routes_to_pistar-[\w.+!]+-py3-none-any\.whl", path.name):
        raise InputError(f"{path}: is not named routes_to_pistar-VERSION-py3-none-any.whl.")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: is damaged, or is not a wheel.")
    return Source(path.name, content)


def _git(root: Path, *words: str) -> str:
    try:
        done = subprocess.run(["git", "-C", root, *words], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
