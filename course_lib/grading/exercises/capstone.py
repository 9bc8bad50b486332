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
from course_lib.grading.exercise import BrokenRuleError, Exercise, Function, Mistake, Plug, Result
from course_lib.grading.exercises.shaped_rewards import shaped, shaped_reward, spread, spread_loss
from course_lib.grading.rehearsal import GPT2_GROUP, USED_UP, StrictPolicy, rehearse
from course_lib.grading.trial import ARRIVED, ending_of, group_in, trial_run
from course_lib.training import Run
from course_lib.worlds import toy_world

MOST_UPDATES = 3  # in one step
ONLY_ON_THE_TOY = (
    "It reaches π* on the toy, but stops on a task with GPT-2's prompts, responses and "
    "group size. Is a size fixed to the toy's, or a batch kept from an earlier run?\n\n"
)


@dataclass
class LearnersRoute(Route):
    answer: Function
    group: int

    @property
    def name(self) -> str:
        return "my_route"

    def step(self, policy: Policy, problem: Problem) -> Iterator[Update]:
        strict = StrictPolicy(policy)
        made = self.answer(strict, problem, self.group)
        for count, loss in enumerate(made if isinstance(made, Iterator) else [made], start=1):
            if count > MOST_UPDATES:
                raise InputError(f"A step may yield at most {MOST_UPDATES} losses.")
            yield loss if isinstance(loss, Update) else Update(loss)
            strict.updates += 1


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
        except (Exception, SystemExit) as error:
            return _stopped(answer, error)
        start, end, ending = run.history[0].kl_to_target, run.latest.kl_to_target, ending_of(run)
        lines.append(f"On the toy {where}, it goes from {start:.3f} to {end:.3f} nats from π*.")
        if ending.kind:
            lines[-1] += f" To pass, it must get within {ARRIVED * start:.3f}."
            name, why = (ending.kind, ending.story)
            if cause and (shift or _nearer_to_first_target(run)):
                name, why = cause
            return result("fail", "\n\n".join([why, "\n".join(lines)]), name)
    try:
        rehearse(LearnersRoute(answer, GPT2_GROUP))
    except (Exception, SystemExit) as error:
        return _stopped(answer, error, ONLY_ON_THE_TOY)
    return result("pass", "\n".join(lines))


def _stopped(answer: Function, error: BaseException, preamble: str = "") -> Result:
    result = partial(Result, "my_route")
    if isinstance(error, CourseError):
        mistake = error.mistake if isinstance(error, BrokenRuleError) else None
        return result("fail", f"{preamble}{error}", mistake)
    if "backward through the graph a second time" in str(error):
        return result("fail", f"{preamble}{USED_UP}", "differentiated-twice")
    if wording.is_unwritten(error):
        return result("todo", wording.TO_DO)
    return result("error", f"{preamble}In training, {wording.crash(answer, error)}")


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


def without_penalty(policy: Policy, problem: Problem, group: int) -> Tensor:
    batch = policy.sample(problem.prompts, group)
    reward = problem.reward(batch)
    return -((reward - reward.mean(-1, True)) * policy.logp(batch).sum(-1)).mean()


def scored_too_soon(policy: Policy, problem: Problem, group: int) -> Iterator[Tensor]:
    yield from list(least_spread(policy, problem, group))


def yielded_twice(policy: Policy, problem: Problem, group: int) -> Iterator[Tensor]:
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
        named("stale-loss", scored_too_soon),
        named("differentiated-twice", yielded_twice),
        named("reward-descended", partial(least_spread, reward=-1.0)),
        named("other-beta", partial(least_spread, beta=lambda beta: 1.0)),
        named("leash-missing", without_penalty),
        named("beta-fixed", partial(least_spread, beta=lambda beta: 0.5)),
        named("baseline-missing", partial(least_spread, loss=lambda x: x.var(correction=0))),
    ],
)

EXERCISES = [shaped_reward, spread_loss, my_route]
