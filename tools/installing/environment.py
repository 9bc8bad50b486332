"""The folder .venv: what is in it, and making it anew without losing one that works."""

import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tools.installing import SetupError, say
from tools.installing.windows import without_limit


class Environment:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".venv"
        self.python = self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        self.unfinished = self.folder / "course-install-unfinished"
        self.previous = root / ".venv.previous"
        self._receipt = self.folder / "course-receipt.json"

    def receipt(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._receipt.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            return {}

    def write_receipt(self, **choices: str) -> None:
        self._receipt.write_text(json.dumps(self._identity() | choices), encoding="utf-8")

    def _identity(self) -> dict[str, str]:
        files = ("pyproject.toml", "constraints.txt")
        pins = b"".join((self.root / name).read_bytes() for name in files)
        return {"folder": str(self.root), "pins": hashlib.sha256(pins).hexdigest()}

    def has_course(self) -> bool:
        receipt = self.receipt()
        current = all(receipt.get(key) == value for key, value in self._identity().items())
        settled = not self.unfinished.exists() and not self.previous.exists()
        return current and settled and self.python.exists()

    def has_moved(self) -> bool:
        receipt = self.receipt()
        return bool(receipt) and (receipt.get("folder") != str(self.root) or not self.has_pip())

    def has_pip(self) -> bool:
        command = [str(self.python), "-P", "-c", "import pip"]
        try:
            return not subprocess.run(command, capture_output=True).returncode
        except OSError:
            return False

    def installed(self, pattern: str) -> list[Path]:
        places = ("Lib/site-packages", "lib/python*/site-packages")
        return [path for place in places for path in self.folder.glob(f"{place}/{pattern}")]

    def fix_path_file(self) -> None:
        """Spell the course's folder in ASCII, in the file that puts it on Python's path.

        pip writes that in UTF-8, which Python 3.11 reads in Windows' code page. With an accent in
        the folder's name, Python then misses course_lib or does not start at all.
        """
        for path in self.installed("*routes_to_pistar.pth"):
            if not (content := path.read_bytes()).isascii():
                folder = content.decode("utf-8", "surrogateescape").strip()
                path.write_text(f"import sys; sys.path.append({folder!a})\n", encoding="ascii")

    def make(self) -> None:
        if not (importlib.util.find_spec("venv") and importlib.util.find_spec("ensurepip")):
            raise SetupError(
                "This Python cannot make virtual environments: its venv module is missing.\n"
                "On Debian or Ubuntu: sudo apt install python{}.{}-venv\n"
                "Elsewhere, install Python from python.org. Then run this again.".format(
                    *sys.version_info[:2]
                )
            )
        self.folder.mkdir(exist_ok=True)
        # If .venv was activated, sys.executable is in the one that has just been set aside.
        base = getattr(sys, "_base_executable", sys.executable)
        if subprocess.call([base, "-m", "venv", str(self.folder)], stdout=sys.stderr):
            raise SetupError(f"Could not make {self.folder}: see above. Delete it and try again.")

    def empty(self) -> None:
        with self._keeping_pip_settings():
            self._discard(self.folder)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Start an empty .venv, and put the old one back unless the block finishes."""
        try:
            with self._keeping_pip_settings():
                self._rename(self.folder, self.previous)
            yield
            self._discard(self.previous)
        finally:
            self.restore_previous()

    def restore_previous(self) -> None:
        if self.previous.exists():
            self._discard(self.folder)
            self._rename(self.previous, self.folder)
            say("The new .venv was not finished, so the earlier one is back in its place.")

    @contextlib.contextmanager
    def _keeping_pip_settings(self) -> Iterator[None]:
        files = (self.folder / "pip.conf", self.folder / "pip.ini")
        settings = {path: path.read_bytes() for path in files if path.exists()}
        yield
        self.folder.mkdir()
        for path, content in settings.items():
            path.write_bytes(content)

    def _discard(self, folder: Path) -> None:
        # Renamed first, so that a half-deleted environment is never taken for a whole one.
        discarded = self.root / ".venv.discarded"
        _delete(discarded)
        if folder.exists():
            self._rename(folder, discarded)
            with contextlib.suppress(OSError):
                _delete(discarded)

    def _rename(self, folder: Path, target: Path) -> None:
        try:
            folder.rename(target)
        except PermissionError as error:
            raise SetupError(
                f"Could not move {folder} ({error.strerror}). If JupyterLab or anything else is\n"
                "using it, close that. If it is activated, run `deactivate`. Then run this again."
            ) from None

    @contextlib.contextmanager
    def only_installer(self) -> Iterator[None]:
        """Keep a second start.py from taking a running install for an interrupted one."""
        with (self.root / ".venv.lock").open("w") as lock:
            try:
                if sys.platform == "win32":
                    import msvcrt

                    msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
                else:
                    import fcntl

                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise SetupError("Another start.py is installing. Let it finish first.") from None
            yield


def _delete(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(without_limit(folder))
