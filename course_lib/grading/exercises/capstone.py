"""Exercises for chapter 10: a route of the learner's own, graded by where it ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from course_lib.core import Batch, Policy, Problem, Route, Update
from course_lib.errors import CourseError, InputError
from course_lib.exact import Target
from course_lib.grading import wording
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug, Result
from course_lib.grading.exercises.inputs import draws, floats
from course_lib.grading.exercises.plugs import as_loss
from course_lib.grading.trial import ARRIVED, ending_of, group_in, trial_run
from course_lib.training import Run
from course_lib.worlds import toy_world

MOST_UPDATES = 3  # in one step
STALE = (
    "The second loss reuses log-probabilities from before the first update. The weights change at "
    "each `yield`, so call `policy.logp` again for every loss."
)


def shaped(logp: Tensor, ref_logp: Tensor, reward: Tensor, beta: float) -> Tensor:
    return reward - beta * (logp - ref_logp).sum(-1)


def spread(values: Tensor) -> Tensor:
    return values.var(-1, correction=0).mean()


def scored_batches() -> Iterator[Inputs]:
    logps = {"logp": floats([[[-1, -2]]]), "ref_logp": floats([[[-2, -2.5]]])}
    yield logps | {"reward": floats([[1]]), "beta": 0.5}
    for draw in draws(3, least=2):
        mask = draw.mask()
        logps = {name: draw.token_logp() * mask for name in ("logp", "ref_logp")}
        yield logps | {"reward": draw.per_row(), "beta": draw.choice(0.1, 2.0)}


shaped_reward = Exercise(
    "shaped_reward",
    solution=shaped,
    cases=scored_batches,
    gradient=["logp"],
    plug=as_loss(lambda f, s: spread(f(s.logp, s.ref_logp, s.reward, s.beta))),
    hints=[
        "A response's ℓ is the sum of its tokens' log-ratios.",
        "RLOO detached this. Here it is the only way for a gradient to reach the policy.",
    ],
    mistakes=[
        Mistake(
            "kl-sign",
            "The drift is added, so the policy is paid for leaving the reference.",
            lambda logp, ref_logp, reward, beta: shaped(logp, ref_logp, reward, -beta),
        ),
        Mistake(
            "mean-not-sum",
            "The tokens are averaged. Probabilities multiply, so their logs add.",
            lambda logp, ref_logp, reward, beta: reward - beta * (logp - ref_logp).mean(-1),
        ),
        Mistake(
            "reference-left-out",
            "Without the reference, the fine is on log π itself. That rewards variety for its "
            "own sake, and forgets what the reference knew.",
            lambda logp, ref_logp, reward, beta: reward - beta * logp.sum(-1),
        ),
        Mistake(
            "beta-left-out",
            "β is not used.",
            lambda logp, ref_logp, reward, beta: shaped(logp, ref_logp, reward, 1.0),
        ),
        Mistake(
            "reward-on-every-token",
            "The reward is counted once for each column. Sum the drift first.",
            lambda logp, ref, reward, beta: shaped(logp, ref, reward * logp.shape[-1], beta),
        ),
    ],
)


def groups() -> Iterator[Inputs]:
    for values in ([[0, 1]], [[3, 3]], [[0, 1], [10, 13]]):
        yield {"shaped": floats(values)}
    for draw in draws(2, least=2):
        yield {"shaped": draw.normal()}


spread_loss = Exercise(
    "spread_loss",
    solution=spread,
    cases=groups,
    gradient=["shaped"],
    plug=as_loss(lambda f, s: f(shaped(s.logp, s.ref_logp, s.reward, s.beta))),
    hints=[
        "Subtract each row's own mean, square, and average everything.",
        "`torch.var` divides by G − 1 unless you pass `correction=0`.",
    ],
    mistakes=[
        Mistake(
            "normalised-across-prompts",
            "This asks for one value across all the prompts, but each has its own β log Z. The "
            "loss could not reach 0 at π*.",
            lambda values: values.var(correction=0),
        ),
        Mistake(
            "mean-not-removed",
            "This pulls the shaped reward to 0, but at π* it is β log Z.",
            lambda values: values.square().mean(),
        ),
        Mistake(
            "wrong-axis",
            "The variance is taken across the prompts. It should be within each group.",
            lambda values: spread(values.T),
        ),
        Mistake(
            "sample-std",
            "That divides by G − 1. It would train as well, but here it should divide by G.",
            lambda values: values.var(-1).mean(),
        ),
        Mistake(
            "std-not-variance",
            "With the square root, the gradient does not shrink as the policy arrives.",
            lambda values: values.std(-1, correction=0).mean(),
        ),
    ],
)


@dataclass
class LearnersRoute(Route):
    answer: Function
    group: int

    @property
    def name(self) -> str:
        return "my_route"

    def step(self, policy: Policy, problem: Problem) -> Iterator[Update]:
        made = self.answer(policy, problem, self.group)
        for count, loss in enumerate(made if isinstance(made, Iterator) else [made], start=1):
            if count > MOST_UPDATES:
                raise InputError(f"A step may yield at most {MOST_UPDATES} losses.")
            yield loss if isinstance(loss, Update) else Update(loss)


WHOLE_ROUTE = Plug(lambda answer, world, _: LearnersRoute(answer, group_in(world)))
# Each changes one thing from the first, so failing only there points to a cause.
TRIALS = [
    ("at β = 0.5", 0.5, 0, None),
    ("at β = 0.25", 0.25, 0, ("beta-fixed", "It works at β = 0.5 alone. Use `problem.beta`.")),
    (
        "with a constant added to each prompt's rewards",
        0.5,
        10,
        (
            "baseline-missing",
            "It fails once a constant is added to each prompt's rewards, although that does not "
            "move π*. Compare responses only within their own prompt's group.",
        ),
    ),
]


def by_distance(answer: Function) -> Result:
    result = partial(Result, "my_route")
    toy, lines = toy_world(), []
    for where, beta, shift, cause in TRIALS:
        offsets = shift * torch.arange(-1.0, len(toy.prompts) - 1)[:, None]
        world = toy.with_reward(partial(_shifted, toy.reward, offsets)) if shift else toy
        try:
            run = trial_run(WHOLE_ROUTE, answer, world, beta)
            while not run.done:
                if run.advance().samples > run.step * len(toy.prompts) * group_in(toy):
                    raise InputError("A step may sample only `group` responses to each prompt.")
        except CourseError as error:
            return result("fail", str(error))
        except (Exception, SystemExit) as error:
            if wording.is_unwritten(error):
                return result("todo", wording.TO_DO)
            if "backward through the graph a second time" in str(error):
                return result("fail", STALE, "stale-loss")
            return result("error", f"In training, {wording.crash(answer, error)}")
        start, end, ending = run.history[0].kl_to_target, run.latest.kl_to_target, ending_of(run)
        lines.append(f"On the toy {where}, it goes from {start:.3f} to {end:.3f} nats from π*.")
        if ending.kind:
            lines[-1] += f" To pass, it must get within {ARRIVED * start:.3f}."
            name, why = (ending.kind, ending.story)
            if cause and (shift or _nearer_to_first_target(run)):
                name, why = cause
            return result("fail", "\n\n".join([why, "\n".join(lines)]), name)
    return result("pass", "\n".join(lines))


def _shifted(reward: Function, offsets: Tensor, batch: Batch) -> Tensor:
    return reward(batch) + offsets


def _nearer_to_first_target(run: Run) -> bool:
    distance = Target(run.world, TRIALS[0][1]).measure(run.policy).kl_to_target
    return distance < run.latest.kl_to_target / 3


def least_spread(
    policy: Policy,
    problem: Problem,
    group: int,
    loss: Function = spread,
    beta: Function = lambda beta: beta,
    reward: float = 1.0,
) -> Iterator[Tensor]:
    batch = policy.sample(problem.prompts, group)
    ref_logp, rewards = problem.reference.logp(batch), reward * problem.reward(batch)
    for _ in range(2):
        yield loss(shaped(policy.logp(batch), ref_logp, rewards, beta(problem.beta)))


def unleashed(policy: Policy, problem: Problem, group: int) -> Tensor:
    batch = policy.sample(problem.prompts, group)
    reward = problem.reward(batch)
    return -((reward - reward.mean(-1, True)) * policy.logp(batch).sum(-1)).mean()


def scored_once(policy: Policy, problem: Problem, group: int) -> Iterator[Tensor]:
    yield from [next(least_spread(policy, problem, group))] * 2


def named(name: str, version: Function) -> Mistake:
    """These are recognised by where the run ends, which also supplies the explanation."""
    return Mistake(name, "", version)


my_route = Exercise(
    "my_route",
    solution=least_spread,
    plug=WHOLE_ROUTE,
    graded_by=by_distance,
    hints=[
        "Start with `batch = policy.sample(problem.prompts, group)`, and get the batch's reward "
        "and the reference's log-probabilities.",
        "A loss is `spread_loss(shaped_reward(...))`. Hand it over with `yield`.",
        "To reuse the batch, loop. The weights change at each `yield`, so call `policy.logp` "
        "again inside the loop.",
    ],
    mistakes=[
        named("stays-at-reference", partial(least_spread, reward=0.0)),
        named("stale-loss", scored_once),
        named("reward-descended", partial(least_spread, reward=-1.0)),
        named("other-beta", partial(least_spread, beta=lambda beta: 1.0)),
        named("leash-missing", unleashed),
        named("beta-fixed", partial(least_spread, beta=lambda beta: 0.5)),
        named("baseline-missing", partial(least_spread, loss=lambda x: x.var(correction=0))),
    ],
)

EXERCISES = [shaped_reward, spread_loss, my_route]
