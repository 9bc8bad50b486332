"""start.py in a scratch folder, with a stand-in for pip so that nothing is downloaded."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import start
from course_lib import nvidia
from tests.conftest import ROOT
from tests.fake_indexes import torch_version_file
from tests.fake_nvidia import MODERN, nvidia_smi_lists
from tools.installing import SetupError, pip, steps, torch_build, windows
from tools.installing.environment import Environment

FAKE_PIP = """
import pathlib, sys, sysconfig
if sys.argv[1] == "install":
    with open("pip-calls", "a") as calls:
        print(*sys.argv[1:], file=calls)
    script = pathlib.Path("pip-script").read_text()
    print(script)
    if "Successfully" not in script:
        sys.exit(1)
    torch = pathlib.Path(sysconfig.get_path("purelib"), "torch")
    if not torch.exists():
        torch.mkdir()
        (torch / "version.py").write_text({cuda!r} if "+cu" in sys.argv[-1] else {cpu!r})
""".format(cuda=torch_version_file("2.13.0+cu130", "13.0"), cpu=torch_version_file("2.13.0", None))
SUCCESS = "Installing collected packages: a\nSuccessfully installed a"
OFFLINE = "WARNING: Retrying after connection broken by 'NewConnectionError'"
CUT_SHORT = "Installing collected packages: a"
REAL_MAKE = Environment.make


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """On Windows with no card, where the usual build suits."""
    root = tmp_path / "Łukasz's cöurse"
    (root / "stand-ins/pip").mkdir(parents=True)
    (root / "stand-ins/pip/__main__.py").write_text(FAKE_PIP)
    (root / "stand-ins/pip/__init__.py").touch()
    (root / "stand-ins/course_lib.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    (root / "pip-script").write_text(SUCCESS)
    shutil.copytree(ROOT / "tools/installing", root / "tools/installing")
    (root / "course_lib").mkdir()
    for name in ("tools", "course_lib"):
        shutil.copy(ROOT / name / "__init__.py", root / name)
    for name in ("start.py", "pyproject.toml", "constraints.txt", "course_lib/nvidia.py"):
        shutil.copy(ROOT / name, root / name)
    monkeypatch.setenv("PYTHONPATH", str(root / "stand-ins"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(start, "ROOT", root)
    monkeypatch.setattr(windows, "limits_paths", lambda: False)
    monkeypatch.setattr(torch_build, "SYSTEM", "win32")
    monkeypatch.setattr(
        Environment, "make", lambda e: venv.create(e.folder, symlinks=os.name != "nt")
    )
    nvidia_smi_lists("", tmp_path, monkeypatch)
    return Environment(root)


@pytest.fixture
def installed(environment):
    steps.set_up(environment, "")
    (environment.folder / "from before").touch()
    return environment


def is_as_before(environment):
    return steps.is_ready(environment, "") and (environment.folder / "from before").exists()


def pip_calls(environment):
    return (environment.root / "pip-calls").read_text().splitlines()


def pip_will(environment, script):
    (environment.root / "pip-script").write_text(script)


def test_it_announces_installs_once_and_adds_test_tools_only_for_tests(environment, capsys):
    for extras in ("", "", "test", "test", "site", ""):
        steps.set_up(environment, extras)
    first, second = pip_calls(environment)
    assert first.endswith("-c constraints.txt -e .[trl]") and second.endswith(".[trl,site,test]")
    out, err = capsys.readouterr()
    assert not out and err.index("Downloading PyTorch 2.13.0") < err.index("Installing")
    assert err.count("Downloading PyTorch") == err.count("Downloading JupyterLab") == 1


def test_new_pins_keep_the_build_and_mention_a_card(installed, tmp_path, monkeypatch, capsys):
    nvidia_smi_lists(MODERN, tmp_path, monkeypatch)
    (installed.root / "constraints.txt").write_text("other==1\ntorch==2.13.0")
    capsys.readouterr()
    steps.set_up(installed, "")
    said = capsys.readouterr().err
    assert len(pip_calls(installed)) == 2 and is_as_before(installed)
    assert "Downloading PyTorch" not in said and "To use it: python start.py torch cuda" in said


def test_a_chosen_build_outlives_a_new_pin_on_torch(installed):
    assert start.main(["torch", "cuda"]) == 0
    (installed.root / "constraints.txt").write_text("torch==2.99.0")
    steps.set_up(installed, "")
    assert pip_calls(installed)[-2].endswith("/cu130 torch==2.99.0+cu130")


def test_the_doctors_advice_works_and_keeps_the_extras_and_pips_settings(environment):
    steps.set_up(environment, "test")
    (environment.folder / "pip.conf").write_text("mine")
    advised = re.search(r"`python start\.py (.*?)`", nvidia.GET_CUDA_BUILD)[1]
    assert start.main(advised.split()) == 0
    assert torch_build.installed_kind(environment) == "cuda" and steps.is_ready(environment, "test")
    assert (environment.folder / "pip.conf").read_text() == "mine"


@pytest.mark.parametrize("command", ["torch", "torch cpu"])
def test_a_build_that_is_there_is_not_installed_again(command, installed):
    assert start.main(command.split()) == 0
    assert len(pip_calls(installed)) == 1 and is_as_before(installed)


def test_builds_that_do_not_exist_are_refused(installed, monkeypatch, capsys):
    assert start.main(["torch", "gpu"]) == 2
    assert "takes cuda, cpu or nothing" in capsys.readouterr().err
    monkeypatch.setattr(torch_build, "SYSTEM", "darwin")
    assert start.main(["torch", "cuda"]) == 1
    assert "no CUDA build for this system" in capsys.readouterr().err and is_as_before(installed)


def test_ctrl_c_during_a_change_of_build_loses_nothing(installed, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pip, "say", interrupt)
    assert start.main(["torch", "cuda"]) == 130 and is_as_before(installed)


def test_the_next_start_undoes_a_change_of_build_that_was_killed(installed):
    installed.folder.rename(installed.previous)
    installed.make()
    installed.unfinished.touch()
    steps.set_up(installed, "")
    assert len(pip_calls(installed)) == 1 and is_as_before(installed)


def test_an_environment_in_use_is_left_alone(installed, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "rename", refuse)
    assert start.main(["torch", "cuda"]) == 1 and is_as_before(installed)
    assert "close that" in capsys.readouterr().err


def test_a_full_disk_does_not_bring_on_a_larger_build(environment, monkeypatch, capsys):
    monkeypatch.setattr(torch_build, "SYSTEM", "linux")
    pip_will(environment, "OSError: [Errno 28] No space left on device")
    assert start.main(["doctor"]) == 1
    assert len(pip_calls(environment)) == 1 and "The disk is full" in capsys.readouterr().err


def test_a_failed_install_is_redone_from_scratch_and_not_called_interrupted(environment, capsys):
    pip_will(environment, CUT_SHORT)
    assert start.main(["doctor"]) == 1
    (environment.folder / "half-written").touch()
    pip_will(environment, SUCCESS)
    steps.set_up(environment, "")
    assert steps.is_ready(environment, "") and not (environment.folder / "half-written").exists()
    assert "interrupted" not in capsys.readouterr().err.lower()


def test_a_moved_course_is_installed_afresh(installed):
    moved = Environment(shutil.copytree(installed.root, installed.root.parent / "b", symlinks=True))
    steps.set_up(moved, "")
    assert steps.is_ready(moved, "") and not (moved.folder / "from before").exists()


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        (OFFLINE, "Check the network connection"),
        ("ERROR: No version satisfies (from versions: none)", "could not get the packages"),
    ],
)
def test_a_failed_download_spares_a_working_environment(script, advice, installed, capsys):
    pip_will(installed, script)
    assert start.main(["test"]) == 1
    assert advice in capsys.readouterr().err and is_as_before(installed)


def test_a_folder_too_long_for_windows_is_refused_at_once(environment, monkeypatch, capsys):
    monkeypatch.setattr(windows, "limits_paths", lambda: True)
    windows.require_room_for_torch(Path("a" * 60))
    with pytest.raises(SetupError, match="has 61 characters"):
        windows.require_room_for_torch(Path("a" * 61))
    monkeypatch.setattr(windows, "LONGEST_ROOT", 10)
    assert start.main([]) == 1
    assert "Move the course's folder" in capsys.readouterr().err
    assert not environment.folder.exists()


def test_a_path_that_windows_refuses_later_gets_the_same_advice(environment, capsys):
    pip_will(environment, f"{CUT_SHORT}\nOSError: [WinError 206] The filename is too long")
    assert start.main([]) == 1
    assert "Move the course's folder" in capsys.readouterr().err


@pytest.mark.parametrize("pip_runs", [False, True])
def test_a_folder_with_accents_is_found_in_any_code_page(pip_runs, installed, monkeypatch):
    packages = sysconfig.get_path("purelib", "venv", {"base": str(installed.folder)})
    path_file = Path(packages, "_editable_impl_routes_to_pistar.pth")

    def write_as_pip_does(*_):
        path_file.write_text(str(installed.root), encoding="utf-8")

    if pip_runs:
        monkeypatch.setattr(pip, "say", write_as_pip_does)
        pip.install(installed, ["-e", "."])
    else:
        write_as_pip_does()
        steps.set_up(installed, "")
    assert path_file.read_bytes().isascii()
    listed = subprocess.check_output([installed.python, "-c", "import sys; print(ascii(sys.path))"])
    assert str(installed.root) in ast.literal_eval(listed.decode())


def test_a_second_installer_is_turned_away(environment):
    with environment.only_installer(), pytest.raises(SetupError, match=r"Another start\.py"):
        steps.set_up(environment, "")


def test_an_old_python_is_told_before_it_meets_newer_code(tmp_path):
    ast.parse((ROOT / "start.py").read_bytes(), feature_version=(3, 6))
    shutil.copy(ROOT / "start.py", tmp_path)  # alone, so any import of ours would fail
    code = "import sys, start; sys.version_info = (3, 9, 1); sys.exit(start.main([]))"
    ran = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 1 and ran.stderr.startswith(b"The course needs Python 3.11")


def test_start_py_alone_as_when_it_is_opened_inside_a_zip(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(start, "ROOT", tmp_path)
    assert start.main([]) == 1 and "extract all of it" in capsys.readouterr().err


def test_no_venv_module(environment, monkeypatch):
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    with pytest.raises(SetupError, match="apt install python3"):
        REAL_MAKE(environment)


def test_arguments_output_and_status_pass_through_to_course(installed):
    command = [sys.executable, "-S", installed.root / "start.py", "target", "a b"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.strip(), ran.stderr) == (7, "['target', 'a b']", "")


@pytest.mark.parametrize("name", ["environment-gpu.yml", "docs/setup.md"])
def test_the_other_ways_to_a_gpu_name_the_pinned_build(name):
    build = torch_build.BUILDS["win32"][1]
    text = (ROOT / name).read_text(encoding="utf-8")
    assert f"torch=={torch_build.pinned_version(Environment(ROOT))}+{build.label}" in text
    assert build.index in text
