"""Try the course on the real Windows wheels, under Wine: `python -m tools.wine FOLDER`.

For Linux on x86-64, with wine, wine64, binutils and micromamba. FOLDER takes a few GB, and a
second run reuses its downloads. Wine is not Windows: docs/setup.md says what this cannot show.
"""

import argparse
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from packaging.requirements import Requirement

from tools import ROOT
from tools.installing.windows import SETTINGS_KEY

PYTHON = "3.11"  # 3.12 crashes in platform.platform() on Wine 8
# Too long with long paths off. Ł is outside the code page, and its UTF-8 has a byte that is too.
COURSE = "users/Zoë Łukasz/Downloads/routes-to-pistar-main (1)/routes-to-pistar-main"
VENV_PYTHON = ".venv/Scripts/python.exe"
TESTS = [
    "tests/test_saved_runs.py",
    "tests/test_submissions.py",
    "tests/test_cli.py",
    "tests/test_table_file.py",
    "tests/test_preferences.py",
    "tests/test_train.py",
    "tests/test_chat_tools.py",
    "notebooks/00_start_here.ipynb",
    "notebooks/02_the_target.ipynb",
    "notebooks/04_policy_gradients.ipynb",
    "solutions/04_policy_gradients.ipynb",
    # It allows 1 GiB, which on Wine the grader's process has passed before it runs a cell.
    "--deselect=tests/test_submissions.py::test_each_runaway_costs_only_the_answers_that_need_it",
]
SAVED_RUN = """
import sys
from course_lib.routes import RLOO
from course_lib.training import Run
from course_lib.worlds import toy_world

run = Run(RLOO(), toy_world(), steps=20)
if sys.argv[1] == "restore":
    run.restore("résumé Ł.pt")
else:
    run.train(autosave="résumé Ł.pt").save("résumé Ł.pt")
print(run.step, run.history[-1])
"""


class Failed(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def on_windows(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = str(folder / "python/python.exe")
        self.course = folder / "prefix/drive_c" / COURSE
        self.out = self.err = ""  # of the last command
        models = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")) / "hub"
        self.variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",  # for file names; the code page is then 1252
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b",  # Microsoft's C library, which conda brings
            "KMP_AFFINITY": "disabled",  # or PyTorch's OpenMP aborts on Wine
            "OMP_NUM_THREADS": "1",
            "PIP_NO_INDEX": "1",
            "PIP_NO_COMPILE": "0",  # pip reads 0 as "do not compile", which saves minutes
            "PIP_FIND_LINKS": on_windows(folder / "wheels"),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": on_windows(models),
        }

    def start(self, *command: str, **variables: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            ["wine", *command],
            cwd=self.course,
            env=self.variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # Python on Wine cannot start with a file here
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )

    def run(self, *command: str, status: int = 0) -> str:
        child = self.start(*command)
        self.out, self.err = child.communicate()
        require(child.returncode == status, f"It exited with {child.returncode}, not {status}.")
        return self.out

    def allow_long_paths(self, allowed: bool) -> None:
        value = ["/v", "LongPathsEnabled", "/t", "REG_DWORD", "/d", str(int(allowed))]
        self.run("reg", "add", f"HKLM\\{SETTINGS_KEY}", *value, "/f")


def fetch_python(folder: Path) -> None:
    if not (folder / "python.exe").exists():
        command = ["micromamba", "create", "-y", "-q", "-p", str(folder), "-c", "conda-forge"]
        command += ["--platform", "win-64", f"python={PYTHON}"]
        subprocess.run(command, env=os.environ | {"CONDA_OVERRIDE_WIN": "10"}, check=True)


def fetch_wheels(folder: Path) -> None:
    # pip would judge the pins' markers by this machine, whatever --platform says.
    windows = {
        "os_name": "nt",
        "sys_platform": "win32",
        "platform_system": "Windows",
        "platform_machine": "AMD64",
        "python_version": PYTHON,
        "python_full_version": f"{PYTHON}.9",
    }
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    wanted = [f"{p.name}{p.specifier}" for p in pins if not p.marker or p.marker.evaluate(windows)]
    command = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "-d", str(folder)]
    command += ["--platform", "win_amd64", "--python-version", windows["python_full_version"]]
    subprocess.run([*command, "--only-binary", ":all:", *wanted, "editables"], check=True)


def supply_random_numbers(system: Path) -> None:
    """Wheels built with Rust import ProcessPrng, which Wine 8 lacks. Forward it to a stand-in."""
    library = system / "bcryptprimitives.dll"
    if not library.exists():
        exports = library.with_suffix(".def")
        exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        subprocess.run(["ld", "-m", "i386pep", "--shared", "-o", library, exports], check=True)


def copy_course(target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, encoding="utf-8").split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


def refuses_a_long_folder_at_once(wine: Wine) -> None:
    wine.allow_long_paths(False)
    for _ in range(2):
        wine.run(wine.python, "start.py", status=1)
        require("Move the course's folder" in wine.err, "It gave no advice.")
        require(not (wine.course / ".venv").exists(), "It began to install.")


def installs_with_long_paths_on(wine: Wine) -> None:
    wine.allow_long_paths(True)
    report = json.loads(wine.run(wine.python, "start.py", "doctor", "--json"))
    require("Windows" in report["checks"][0]["detail"], "This is not Python for Windows.")
    require("Zoë Łukasz" in report["checks"][0]["detail"], "This is not the course's .venv.")


def grades(wine: Wine) -> None:
    for folder, status, expected in (("solutions", 0, "pass"), ("exercises", 1, "todo")):
        marks = f"{folder} Ł.csv"
        grade = ["start.py", "grade", folder, "--json", "--csv", marks, "--seconds", "120"]
        results = json.loads(wine.run(wine.python, *grade, status=status))["results"]
        require({row["status"] for row in results} == {expected}, f"Not all are {expected}.")
        require((wine.course / marks).exists(), "There is no CSV.")


def saves_and_restores_a_run(wine: Wine) -> None:
    saved, restored = (wine.run(VENV_PYTHON, "-c", SAVED_RUN, act) for act in ("save", "restore"))
    require(saved.startswith("20 ") and saved == restored, f"What was saved was {saved}")


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def serves_jupyterlab(wine: Wine) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    settings = {"ServerApp": {"ip": "127.0.0.1"}, "LabApp": {"open_browser": False}}
    (wine.folder / "jupyter_server_config.json").write_text(json.dumps(settings))
    lab = wine.start(
        wine.python,
        "start.py",
        JUPYTER_PORT=str(port),
        JUPYTER_TOKEN=token,
        JUPYTER_CONFIG_DIR=on_windows(wine.folder),
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, body: bytes | None = None) -> bytes:
        with opener.open(f"http://127.0.0.1:{port}/{path}?token={token}", body, 120) as answer:
            return bytes(answer.read())

    try:
        deadline = time.monotonic() + 300
        while not is_listening(port):
            require(lab.poll() is None and time.monotonic() < deadline, "It did not start.")
            time.sleep(1)
        require(b"jupyter-config-data" in ask("lab"), "It does not serve its page.")
        require(b"course_lib" in ask("api/contents/notebooks/00_start_here.ipynb"), "No notebook.")
        require(b"python3" in ask("api/kernels", b"{}"), "It starts no kernel.")
        ask("api/shutdown", b"")
        require(lab.wait(120) == 0, "It did not end cleanly.")
    finally:
        subprocess.run(["wineserver", "-k"], env=wine.variables)  # ends only this FOLDER's programs
        wine.out, wine.err = lab.communicate()


def passes_tests_and_notebooks(wine: Wine, tests: list[str]) -> None:
    wine.run(wine.python, "-c", "import start; raise SystemExit(start.install('test', ''))")
    print(wine.run(VENV_PYTHON, "-m", "pytest", "-q", *tests).splitlines()[-1])


def attempt(check: Callable[..., None], wine: Wine, *arguments: object) -> bool:
    print("==", check.__name__.replace("_", " "), flush=True)
    try:
        check(wine, *arguments)
    except (Failed, OSError, ValueError, subprocess.TimeoutExpired) as error:
        print(wine.out[-20_000:], wine.err[-5_000:], sep="\n")
        print(f"FAILED: {error}", flush=True)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.wine", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="outside the course's folder")
    parser.add_argument("tests", nargs="*", default=TESTS, help="tests and notebooks to run")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if missing := [name for name in ("wine", "micromamba", "git", "ld") if not shutil.which(name)]:
        parser.error(f"install {' and '.join(missing)} first")
    if folder.is_relative_to(ROOT) or " " in str(folder):
        parser.error("FOLDER must be outside the course's folder, and have no space in its path")
    wine = Wine(folder)
    fetch_python(folder / "python")
    fetch_wheels(folder / "wheels")
    (folder / "prefix").mkdir(exist_ok=True)
    subprocess.run(["winecfg", "-v", "win10"], env=wine.variables, check=True)
    supply_random_numbers(folder / "prefix/drive_c/windows/system32")
    copy_course(wine.course)
    passed = [attempt(refuses_a_long_folder_at_once, wine)]
    if not attempt(installs_with_long_paths_on, wine):
        return 1
    passed += [attempt(c, wine) for c in (grades, saves_and_restores_a_run, serves_jupyterlab)]
    passed.append(attempt(passes_tests_and_notebooks, wine, arguments.tests))
    print("All passed." if all(passed) else f"{passed.count(False)} failed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
