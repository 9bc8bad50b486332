"""A stand-in for nvidia-smi, first on PATH."""

import os
import sys

MODERN = "NVIDIA GeForce RTX 4060, 580.95.05, 8.9"
TOO_OLD = "NVIDIA GeForce GTX 1080, 580.95.05, 6.1"
OLD_DRIVER = "Tesla T4, 550.54.15, 7.5"


def nvidia_smi_runs(source, folder, monkeypatch):
    folder = folder / "driver"
    folder.mkdir(exist_ok=True)
    (folder / "smi.py").write_text(source)
    monkeypatch.setenv("FAKE_SMI_PYTHON", sys.executable)  # a batch file cannot spell every path
    if os.name == "nt":
        (folder / "nvidia-smi.bat").write_text('@"%FAKE_SMI_PYTHON%" -I -S "%~dp0smi.py" %*')
    else:
        command = f'"$FAKE_SMI_PYTHON" -I -S "{folder / "smi.py"}"'
        (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec {command} "$@"')
        (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def nvidia_smi_lists(rows, folder, monkeypatch):
    nvidia_smi_runs(f"print({rows!r})", folder, monkeypatch)
