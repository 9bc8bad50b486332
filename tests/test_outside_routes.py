"""A route from outside the package: raced like any other, and promised nothing."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from pytest import approx

from course_lib import maths
from course_lib.exact import Prediction
from course_lib.race import Race
from course_lib.routes import GRPO, PPO, RLOO, registry
from course_lib.routes.registry import ROUTES, Entry, register
from course_lib.training import Run
from course_lib.views import live_race, watch_race
from course_lib.views.style import colours

FILE = """
from course_lib.core import Route, Update
from course_lib.routes import GRPO, RLOO

class Mine(Route):
    def __init__(self, group):
        self.group = group

    def step(self, policy, problem):
        print("a debugging line")
        yield from RLOO(self.group).step(policy, problem)

class Broken(Route):
    def step(self, policy, problem):
        yield Update(1 / 0)

class Sneaky(RLOO):
    name = "../up"

class Needy(RLOO):
    def __init__(self, temperature):
        pass

ready = GRPO(divide_by_length=False)
def made(group):
    return Mine(2 * group)
def nothing():
    return 3
"""


@pytest.fixture
def race(course):
    Path("mine.py").write_text(FILE)
    return lambda line: course(f"race --steps 3 {line}")


def test_a_class_a_route_and_a_function_race_from_a_file(race):
    routes = ["rloo", "mine.py:Mine", "mine.py:made", "mine.py:ready", "grpo"]
    status, out, _ = race("--json --group 5 " + " ".join(f"--route {name}" for name in routes))
    runs = {run["route"]: run for run in json.loads(out)["runs"]}
    assert status == 0 and list(runs) == ["rloo", "mine", "mine-2", "grpo-2", "grpo"]
    assert runs["mine"]["kl_to_target"] == runs["rloo"]["kl_to_target"]
    assert runs["mine-2"]["samples"] == 2 * runs["mine"]["samples"] == 2 * 3 * 4 * 5
    assert runs["mine"]["prediction_method"] == "unknown"
    assert runs["grpo-2"]["predicted_kl_to_target"] != runs["grpo"]["predicted_kl_to_target"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Broken", "broken raised ZeroDivisionError, at line 15"),
        ("Needy", "Needy could not be made into a route: TypeError"),
        ("nothing", "nothing returned int, and not a Route"),
        ("absent", "has no route 'absent'. It defines: Mine, Broken"),
    ],
)
def test_a_route_that_cannot_race_is_told_why(race, name, words):
    status, out, error = race(f"--route mine.py:{name}")
    assert status == 2 and not out and words in error and "Traceback" not in error


def test_a_routes_name_cannot_leave_the_folder_that_it_is_saved_in(race):
    assert race("--route mine.py:Sneaky --save out")[0] == 0
    assert {path.name for path in Path("out").iterdir()} == {"reference.csv", "___up-0.csv"}


@dataclass
class Copy(RLOO):
    pass


@dataclass
class Claiming(RLOO):
    def end_point(self, target):
        return Prediction.at(target, target.ref_logp, "closed-form", "It stays put.")


def test_a_notebook_adds_its_own_route_to_the_live_race(toy, monkeypatch):
    shown = []
    monkeypatch.setattr(live_race, "display", shown.append)
    asyncio.run(watch_race(toy, ["rloo", Copy, Claiming(4)], steps=2))
    caption = shown[0].canvas.scene["caption"]
    assert "Step 2" in caption and "claiming 0." in caption
    assert caption.endswith("No prediction: copy.") and shown[0].controls["copy"].value


def test_a_registered_route_is_found_everywhere(toy, monkeypatch):
    monkeypatch.setitem(ROUTES, "copy", None)  # so that it is removed afterwards
    register(Entry("copy", Copy, colour="#123456"))
    assert list(registry.ROUTES)[-1] == "copy" and colours(["copy"]) == ["#123456"]
    assert Race(toy, group=3).run("copy").route.group == 3


def test_only_a_routes_own_code_gets_its_prediction(toy, monkeypatch):
    def method(route):
        return Run(route, toy).predict().method

    def step(self, policy, problem):
        yield from ()

    assert method(Copy()) == method(RLOO(advantage=lambda reward: reward)) == "unknown"
    own = Run(Claiming(), toy)
    assert own.predict().kl_to_target == approx(own.latest.kl_to_target)
    assert method(GRPO(policy_loss=maths.clipped_loss)) == "fixed-point"
    for name in ("step", "_minibatches"):
        route = PPO()
        setattr(route, name, step)
        assert method(route) == "unknown"
    monkeypatch.setattr(RLOO, "step", step)
    assert method(RLOO()) == method(Claiming()) == "unknown"
