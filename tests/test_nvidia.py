"""Finding NVIDIA cards, with a stand-in for nvidia-smi."""

import pytest

from course_lib import nvidia
from course_lib.nvidia import Card
from tests.fake_nvidia import MODERN, TOO_OLD, nvidia_smi_lists, nvidia_smi_runs

BEFORE_COMPUTE_CAP = """
import sys
if "compute_cap" in sys.argv[1]:
    print('Field "compute_cap" is not a valid field to query.')
    sys.exit(2)
print("Tesla K80, 470.82.01")
"""


def test_every_card_is_listed(tmp_path, monkeypatch):
    nvidia_smi_lists(f"{MODERN}\n{TOO_OLD}\nA, B, 581.15, [N/A]\nA warning", tmp_path, monkeypatch)
    assert nvidia.cards() == [
        Card("NVIDIA GeForce RTX 4060", (580, 95, 5), (8, 9)),
        Card("NVIDIA GeForce GTX 1080", (580, 95, 5), (6, 1)),
        Card("A, B", (581, 15), ()),
    ]


def test_a_driver_that_cannot_report_the_capability(tmp_path, monkeypatch):
    nvidia_smi_runs(BEFORE_COMPUTE_CAP, tmp_path, monkeypatch)
    assert nvidia.cards() == [Card("Tesla K80", (470, 82, 1), ())]


@pytest.mark.parametrize(
    "source",
    [
        "print('It failed, for one reason, or another'); raise SystemExit(9)",
        "import sys; sys.stdout.buffer.write(bytes([255, 254, 129]))",
    ],
)
def test_a_broken_nvidia_smi_means_no_cards(source, tmp_path, monkeypatch):
    nvidia_smi_runs(source, tmp_path, monkeypatch)
    assert nvidia.cards() == []


def test_a_stuck_nvidia_smi_is_not_waited_for(tmp_path, monkeypatch):
    nvidia_smi_runs(f"import time; time.sleep(5); print({MODERN!r})", tmp_path, monkeypatch)
    monkeypatch.setattr(nvidia, "PATIENCE_SECONDS", 0.2)
    assert nvidia.cards() == []


def test_no_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert nvidia.cards() == []


@pytest.mark.parametrize(
    ("driver", "capability", "ending"),
    [
        ((580, 65), (7, 5), None),
        ((590, 1), (12, 0), None),
        ((580, 65), (), None),
        ((580, 65), (7, 0), "needs 7.5 or more, so use the CPU."),
        ((470, 82), (6, 1), "so use the CPU."),  # a new driver would not help
        ((575, 99), (8, 6), "needs 580 or later, so update NVIDIA's driver."),
        ((470, 82), (), "driver if the card has compute capability 7.5 or more."),
    ],
)
def test_obstacles(driver, capability, ending, monkeypatch):
    monkeypatch.setattr(nvidia, "OLDEST_CAPABILITY", (7, 5))
    said = nvidia.obstacle(Card("card", driver, capability))
    assert said.endswith(ending) if ending else said == ""
