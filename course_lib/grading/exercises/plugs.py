"""Routes with a place for a learner's function, where the library's own have none."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from course_lib.core import Batch, Policy, Problem, Route, Update
from course_lib.core.shapes import PerSample, PerToken, Scalar
from course_lib.grading.exercise import Function, Plug
from course_lib.grading.trial import group_in
from course_lib.routes import DPO

# Enough that DPO's own noise does not hide what the learner's function does.
PAIRS, PAIRS_IN_A_STEP = 300_000, 1024


@dataclass(frozen=True)
class Sampled:
    batch: Batch
    logp: PerToken
    ref_logp: PerToken
    reward: PerSample
    beta: float

    @property
    def shaped(self) -> PerSample:
        return self.reward - self.beta * (self.logp.detach() - self.ref_logp).sum(-1)


@dataclass
class OneUpdate(Route):
    """Sample a batch, and descend `loss` of it."""

    loss: Callable[[Sampled], Scalar]
    group: int
    from_reference: bool = False

    @property
    def name(self) -> str:
        return "The run"

    def step(self, policy: Policy, problem: Problem) -> Iterator[Update]:
        sampler = problem.reference if self.from_reference else policy
        batch = sampler.sample(problem.prompts, self.group)
        logp, ref_logp = policy.logp(batch), problem.reference.logp(batch)
        yield Update(self.loss(Sampled(batch, logp, ref_logp, problem.reward(batch), problem.beta)))


def as_loss(loss: Callable[[Function, Sampled], Scalar]) -> Plug:
    return Plug(lambda f, world, _: OneUpdate(lambda sampled: loss(f, sampled), group_in(world)))


def as_preference_loss(loss: Callable[[Function, PerSample, PerSample], PerSample]) -> Plug:
    def route(answer: Function, *_: object) -> Route:
        return DPO(PAIRS, batch_size=PAIRS_IN_A_STEP, loss=lambda *sides: loss(answer, *sides))

    return Plug(route)
