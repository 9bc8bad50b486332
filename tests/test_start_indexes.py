"""start.py's choice of PyTorch, with the real pip and tiny wheels served on loopback."""

import os
import venv

import pytest

import start
from tests.fake_indexes import Indexes, write_project
from tests.fake_nvidia import MODERN, TOO_OLD, nvidia_smi_lists
from tools.installing import pip, torch_build, windows
from tools.installing.environment import Environment


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    indexes = Indexes(tmp_path_factory.mktemp("indexes"))
    yield indexes
    indexes.server.shutdown()
    indexes.server.server_close()


@pytest.fixture
def environment(indexes, tmp_path, monkeypatch):
    root = tmp_path / "a cöurse"
    (root / "tools/installing").mkdir(parents=True)
    write_project(root)
    for name in list(os.environ):
        if name.upper().startswith("PIP_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads 0 as "do not isolate"
    monkeypatch.setenv("PYTHONPATH", str(indexes.library))
    monkeypatch.setattr("sys.path", start.sys.path.copy())
    monkeypatch.setattr(start, "ROOT", root)
    monkeypatch.setattr(windows, "limits_paths", lambda: False)
    monkeypatch.setattr(torch_build, "PYTORCH_INDEX", f"{indexes.url}/pytorch")
    monkeypatch.setattr(
        Environment, "make", lambda e: venv.create(e.folder, symlinks=os.name != "nt")
    )
    indexes.clear()
    return Environment(root)


@pytest.fixture
def machine(environment, indexes, tmp_path, monkeypatch):
    def become(system, card="", pytorch_is_up=True):
        monkeypatch.setattr(torch_build, "SYSTEM", system)
        nvidia_smi_lists(card, tmp_path, monkeypatch)
        indexes.clear()
        indexes.offer("pypi", "2.13.0", cuda="13.0" if system == "linux" else None)
        if pytorch_is_up:
            indexes.offer("pytorch/cpu", "2.13.0+cpu")
            indexes.offer("pytorch/cu130", "2.13.0+cu130", cuda="13.0")

    return become


def first_start():
    return start.install("", "")


@pytest.mark.parametrize(
    ("system", "card", "index", "announced"),
    [
        ("linux", "", "pytorch/cpu", "the CPU build: about 200 MB"),
        ("linux", f"{TOO_OLD}\n{MODERN}", "pypi", "the CUDA build: about 3 GB"),
        ("win32", MODERN, "pytorch/cu130", "the CUDA build: about 1.9 GB"),
        ("win32", TOO_OLD, "pypi", "the CPU build: about 120 MB"),
    ],
    ids=["linux", "linux with a card", "windows with a card", "windows with an old card"],
)
def test_the_build_suits_the_machine(system, card, index, announced, machine, indexes, capsys):
    machine(system, card)
    assert first_start() == 0
    assert indexes.downloaded_from() == {index}
    said = capsys.readouterr().err
    assert announced in said and f"is installed: {announced.partition(':')[0]}." in said


def test_the_usual_build_stands_in_and_is_announced(machine, indexes, capsys):
    machine("linux", pytorch_is_up=False)
    assert first_start() == 0
    assert indexes.was_asked("pytorch/cpu") and indexes.downloaded_from() == {"pypi"}
    said = capsys.readouterr().err
    assert "the usual CUDA build (about 3 GB) instead" in said and "start.py torch cpu" in said


def test_the_users_index_wins(machine, environment, indexes, monkeypatch, capsys):
    machine("win32", MODERN)
    indexes.offer("own", "2.13.0")
    monkeypatch.setenv("PIP_INDEX_URL", f"{indexes.url}/own")
    assert first_start() == 0
    assert indexes.downloaded_from() == {"own"}
    said = capsys.readouterr().err
    assert "(PIP_INDEX_URL)" in said and "1.9 GB" not in said and "start.py torch cuda" in said

    assert start.main(["torch", "cuda"]) == 1 and not indexes.was_asked("pytorch")
    advised = f"{indexes.url}/pytorch/cu130"
    assert f"set PIP_EXTRA_INDEX_URL to {advised} " in capsys.readouterr().err
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", advised)
    assert start.main(["torch", "cuda"]) == 0
    assert torch_build.installed_kind(environment) == "cuda"


def test_a_card_is_added_and_failed_attempts_lose_nothing(machine, environment, indexes, capsys):
    machine("win32")
    assert first_start() == 0
    before = {path: path.read_bytes() for path in environment.installed("*/*.*")}

    machine("win32", MODERN, pytorch_is_up=False)
    assert start.main(["torch", "cuda"]) == 1
    indexes.offer("pytorch/cu130", "2.13.0+cu130", "13.0", {"torch/version.py/cannot": "be made"})
    assert start.main(["torch", "cuda"]) == 1
    assert "failed while writing" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in environment.installed("*/*.*")} == before
    assert environment.has_course()

    machine("win32", MODERN)
    assert start.main(["torch"]) == 0
    assert torch_build.installed_kind(environment) == "cuda" and environment.has_course()
    assert {path.name for path in environment.root.glob(".venv*")} == {".venv", ".venv.lock"}


def test_cuda_can_be_asked_for_beside_an_index_of_cpu_builds(machine, environment, indexes):
    machine("linux")
    environment.make()
    settings = environment.folder / ("pip.ini" if os.name == "nt" else "pip.conf")
    settings.write_text(f"[install]\nextra-index-url = {indexes.url}/pytorch/cpu\n")
    assert start.main(["torch", "cuda"]) == 0
    assert indexes.downloaded_from() == {"pypi"}


@pytest.mark.parametrize(
    ("file", "variables", "found"),
    [
        ("[global]\ntimeout = 9\n[download]\nindex-url = x", {"PIP_NO_INDEX": "0"}, []),
        ("[global]\nno-index = yes", {"PIP_NO_INDEX": "off", "PIP_INDEX_URL": ""}, []),
        (
            "[global]\nquiet = 1\nindex_url = x\n[install]\nfind-links =\n a\n b",
            {"PIP_EXTRA_INDEX_URL": "x", "PIP_NO_INDEX": "1"},
            ["global.index-url", "PIP_EXTRA_INDEX_URL", "install.find-links", "PIP_NO_INDEX"],
        ),
    ],
    ids=["other settings", "turned off", "every kind"],
)
def test_what_counts_as_an_index_of_the_users(file, variables, found, environment, monkeypatch):
    environment.make()
    (environment.root / "settings").write_text(file)
    for name, value in (variables | {"PIP_CONFIG_FILE": "settings"}).items():
        monkeypatch.setenv(name, value)
    assert pip.index_settings(environment) == found
