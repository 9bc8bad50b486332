"""Training with a learner's function, and saying where it ended."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from course_lib.audit.metric import Metric
from course_lib.audit.verdict import Uncertainty, judge
from course_lib.core import World, require_counted
from course_lib.errors import InputError
from course_lib.exact import Target
from course_lib.grading.exercise import Function, Plug
from course_lib.grading.guard import Guarded
from course_lib.hardware import budget
from course_lib.training import Run

TABLE_STEPS = 400
# A share of the starting distance. Right routes leave up to 0.035, and wrong targets 0.12 or more.
ARRIVED = 0.06


def group_in(world: World) -> int:
    return max(16, world.defaults.group)


def trial_run(plug: Plug, function: Function, world: World, beta: float) -> Run:
    """Not yet trained."""
    guarded = Guarded(function)

    def piece(*arguments: Any) -> Any:
        returned = guarded(*arguments)
        if returned is None:
            raise InputError("Your function returned None. Is a `return` missing?")
        if isinstance(returned, Tensor | list) or hasattr(returned, "__array__"):
            return torch.as_tensor(returned).double()
        return returned

    return Run(
        plug.route(piece, world, beta),
        world,
        beta=beta * plug.start_beta,
        steps=budget().pick(quick=2, laptop=120) if world.is_neural else TABLE_STEPS,
        learning_rate=world.defaults.learning_rate * plug.rate,
        checkpoints=25,
        measured_against=Target(world, beta),
    )


@dataclass(frozen=True)
class Ending:
    """`kind` is empty if the run arrived at π*, and otherwise names what happened."""

    kind: str
    story: str


def ending_of(run: Run) -> Ending:
    target, start, end = run.measured_against, run.history[0], run.latest
    assert isinstance(target, Target)
    with torch.no_grad():
        logp = require_counted(run.world).enumeration.logp(run.policy).double()
    # A short run leaves rare responses' log-probabilities noisy, so it is judged by KL alone.
    allowed, unexplained = ARRIVED * start.kl_to_target, end.kl_to_target / 3
    known = Uncertainty(gap=math.inf, nats=allowed, nats_to_other=unexplained, by_prompt=False)
    found = judge(logp, known, Metric(target))
    if found.kind == "target":
        return Ending("", "It arrives at π*.")
    if end.kl_to_reference < 0.05 * target.kl_to_reference.mean():
        return Ending(
            "stays-at-reference", "It hardly leaves the reference. Does the reward reach the loss?"
        )
    if end.reward < start.reward - 0.1 * (target.reward.mean().item() - start.reward):
        return Ending("reward-descended", "Its reward went down. Is a sign the wrong way round?")
    if found.kind == "other-beta":
        how = "little" if found.beta > target.beta else "much"
        return Ending(
            "other-beta",
            f"It is only {found.nats_to_nearest:.3f} nats from the π* of β = {found.beta:.2g}. "
            f"Beside the KL term, the reward is having too {how} effect.",
        )
    if found.kind == "collapse":
        return Ending(
            "leash-missing",
            "It earns more than π* and strays much further, so the KL term is not holding it.",
        )
    return Ending(
        "elsewhere", "No other β accounts for what is left: it aims elsewhere, or is noisy."
    )
