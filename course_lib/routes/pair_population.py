"""Any loss on pairs with unlimited data: its exact mean over every pair and both labels."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from course_lib.core import Batch, Comparisons, Enumeration, Policy, Problem, Route, Update
from course_lib.core.problem import check_finite
from course_lib.errors import InputError
from course_lib.exact import Prediction, Target
from course_lib.exact.prediction import predict
from course_lib.maths.pair_losses import Side
from course_lib.maths.preferences import win_chances
from course_lib.routes.pair_route import PairRoute, Pairs
from course_lib.routes.win_table import check_pair_count


def _tools_logp(reference: Policy, batch: Batch) -> Tensor:
    by_tool = batch.mask - batch.policy_mask
    if not by_tool.any():  # which spares a network a pass over every response
        return by_tool.sum(-1)
    return reference.logp(batch).where(by_tool > 0, 0.0).sum(-1)


@dataclass
class Population(Route):
    """`route`, with each pair weighted by how often it would be drawn, in place of samples."""

    route: PairRoute
    enumeration: Enumeration = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.route, PairRoute):
            raise InputError(
                "Population needs a loss on pairs, such as IPO(). For DPO, give it DPOVariant()."
            )
        if isinstance(self.route.source, Comparisons):
            raise InputError("Population needs a policy as its source, and not a set of pairs.")
        self.source = self.route.source  # so that a saved run's fingerprint covers it

    @property
    def name(self) -> str:
        return f"{self.route.name}-population"

    def prepare(self, problem: Problem) -> None:
        route, listed = self.route, self.enumeration
        route.check_settings(problem)
        check_pair_count(*listed.rows.shape, self.name, f"Use {route.name}, which samples pairs.")
        self._ref_logp = listed.logp(problem.reference)
        self._possible = self._ref_logp.isfinite()
        self._length = listed.batch.per_response(lambda b: b.policy_mask.sum(-1)).clamp_min(1)
        self._tools_logp = listed.batch.per_response(partial(_tools_logp, problem.reference))
        self._drawn = listed.logp(route.sampler(problem.reference, problem.reference)).exp()
        if (self._drawn[~self._possible] > 0).any():
            raise InputError("The source can draw a response that the reference rules out.")
        if route.wins is None:
            check_finite(reward := problem.reward(listed.batch).where(self._possible, 0.0))
            wins = win_chances(reward.detach().double(), route.noise)
        else:
            wins = route.wins.chances_in(listed)
        self._wins = [wins]  # in a list, which a save leaves out: it is large, and never changes

    def step(self, policy: Policy, problem: Problem) -> Iterator[Update]:
        logp, possible = self.enumeration.logp(policy), self._possible
        log_ratio, chance = (logp - self._ref_logp).where(possible, 0.0), logp.detach().exp()
        drawn = chance if self.route.is_online else self._drawn.detach()
        pairs = Pairs.among(
            Side((logp - self._tools_logp).where(possible, 0.0), log_ratio, self._length),
            weight=drawn[:, :, None] * drawn[:, None, :] * self._wins[0],
            kl=lambda: (chance * log_ratio).sum(-1).mean(),
        )
        yield Update(self.route.loss(pairs, problem.beta))

    def end_point(self, target: Target) -> Prediction:
        return predict(self.route, target)
