"""PyPI, PyTorch's index and a user's own on loopback, and a pip that can reach nothing else."""

import functools
import http.server
import inspect
import shutil
import threading
import zipfile
from pathlib import Path

import pip

# Before the real pip starts: its default index is ours, and it reads only .venv's own settings.
CONFINED_MAIN = """
import sys

def confine(event, arguments):
    if event == "socket.getaddrinfo" and arguments[:2] != ("127.0.0.1", {port}):
        sys.exit(f"A test's pip asked for {{arguments[:2]}}")

sys.addaudithook(confine)
from pip._internal import configuration
from pip._internal.models.index import PyPI

PyPI.simple_url = "http://127.0.0.1:{port}/pypi"
site = configuration.get_configuration_files()["site"]
configuration.get_configuration_files = lambda: {{"global": [], "user": [], "site": site}}
from pip._internal.cli.main import main

sys.exit(main())
"""
PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
def build_editable(folder, config_settings=None, metadata_directory=None):
    needs = "Provides-Extra: trl\\nRequires-Dist: torch\\n"
    return write_wheel(Path(folder), "routes_to_pistar", "1", {}, needs)
"""


def write_wheel(folder, name, version, files, needs=""):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for place, content in files.items():
            wheel.writestr(place, content)
    return path.name


def write_project(root):
    """A course that needs only torch, and is built with no download."""
    (root / "pyproject.toml").write_text(PROJECT)
    (root / "constraints.txt").write_text("torch==2.13.0\n")
    imports = "import zipfile\nfrom pathlib import Path\n"
    (root / "backend.py").write_text(imports + inspect.getsource(write_wheel) + BACKEND)


def torch_version_file(version, cuda):
    return f"__version__ = {version!r}\ncuda: 'str | None' = {cuda!r}\nhip = None\n"


class Indexes:
    def __init__(self, folder):
        self.served, self.library = folder / "served", folder / "library"
        self.asked = asked = []

        class Handler(http.server.SimpleHTTPRequestHandler):
            def log_message(self, *_):
                asked.append(self.path)

        handler = functools.partial(Handler, directory=self.served)
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        port = self.server.server_address[1]
        self.url = f"http://127.0.0.1:{port}"
        shutil.copytree(Path(pip.__file__).parent, self.library / "pip")
        (self.library / "pip/__main__.py").write_text(CONFINED_MAIN.format(port=port))
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def clear(self):
        shutil.rmtree(self.served, ignore_errors=True)
        self.asked.clear()

    def offer(self, index, version, cuda=None, files=None):
        files = {"torch/version.py": torch_version_file(version, cuda)} | (files or {})
        write_wheel(self.served / index / "torch", "torch", version, files)

    def downloaded_from(self):
        return {path.partition("/torch/")[0][1:] for path in self.asked if path.endswith(".whl")}

    def was_asked(self, index):
        return any(path.startswith(f"/{index}") for path in self.asked)
