"""Training with a learner's function, and saying where it ended."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from course_lib.core import World, require_counted
from course_lib.errors import InputError
from course_lib.exact import Target
from course_lib.grading.exercise import Function, Plug
from course_lib.grading.guard import Guarded
from course_lib.hardware import budget
from course_lib.training import Run
from course_lib.worlds.grammar import GrammarWorld

TABLE_STEPS = 400
# A share of the starting distance. Right routes leave up to 0.035, and wrong targets 0.12 or more.
ARRIVED = 0.06
NO_PENALTY = 1 / 8  # a best fit at this share of β, or less, is not taken for another β
_BETA_FACTORS = [2 ** (eighth / 8) for eighth in range(-32, 33)]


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

    on_network = isinstance(world, GrammarWorld)
    return Run(
        plug.route(piece, world, beta),
        world,
        beta=beta * plug.start_beta,
        steps=budget().pick(quick=2, laptop=120) if on_network else TABLE_STEPS,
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
    if end.kl_to_target <= ARRIVED * start.kl_to_target:
        return Ending("", "It arrives at π*.")
    optimal_kl = target.kl_to_reference.mean().item()
    if end.kl_to_reference < 0.05 * optimal_kl:
        return Ending(
            "stays-at-reference", "It hardly leaves the reference. Does the reward reach the loss?"
        )
    if end.reward < start.reward - 0.1 * (target.reward.mean().item() - start.reward):
        return Ending("reward-descended", "Its reward went down. Is a sign the wrong way round?")
    beta, distance = _nearest_optimum(run, target.beta)
    if distance < end.kl_to_target / 3 and beta / target.beta > NO_PENALTY:
        return Ending(
            "other-beta",
            f"It is only {distance:.3f} nats from the π* of β = {beta:.2g}. Beside the KL term, "
            f"the reward is having too {'little' if beta > target.beta else 'much'} effect.",
        )
    if end.reward > target.reward.mean() and end.kl_to_reference > 2 * optimal_kl:
        return Ending(
            "leash-missing",
            "It earns more than π* and strays much further, so the KL term is not holding it.",
        )
    return Ending(
        "elsewhere", "No other β accounts for what is left: it aims elsewhere, or is noisy."
    )


def _nearest_optimum(run: Run, beta: float) -> tuple[float, float]:
    with torch.no_grad():
        logp = require_counted(run.world).enumeration.logp(run.policy)
    betas = [beta * factor for factor in _BETA_FACTORS]
    distances = [Target(run.world, b).measure_logp(logp).kl_to_target for b in betas]
    return min(zip(betas, distances, strict=True), key=lambda pair: pair[1])
