"""Where a route will settle, worked out before it trains.

This is the end point of a policy that can be any distribution, given unlimited steps that shrink
to nothing. A real run also carries the noise and the unfinished business of its last steps.
"""

import math
import statistics
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from course_lib import maths
from course_lib.core import Policy, Route, World
from course_lib.core.shapes import Flat
from course_lib.errors import InputError
from course_lib.exact.choosing import beta_for_kl
from course_lib.exact.data_end import NoEnd, fitted_scores, kept_logp
from course_lib.exact.grpo_end import BALANCES, grpo_end
from course_lib.exact.target import Measurement, Target
from course_lib.routes import (
    DPO,
    GRPO,
    PPO,
    RLOO,
    Distill,
    ExactGradient,
    PopulationDPO,
    Reinforce,
    Rejection,
)

Method = Literal["closed-form", "fixed-point", "monte-carlo", "no-optimum", "unknown"]
REPLICATES = 4

_KNOWN = (ExactGradient, PopulationDPO, Reinforce, RLOO, PPO, GRPO, DPO, Rejection, Distill)


@dataclass(frozen=True)
class Prediction:
    """`end` and `policy` are None where the method is "no-optimum" or "unknown".

    `error` is that of `end.kl_to_target`, in nats: a standard error for "monte-carlo", and
    otherwise the size of the solver's last step.
    """

    method: Method
    why: str
    end: Measurement | None = None
    error: float | None = None
    policy: Policy | None = None

    @property
    def kl_to_target(self) -> float | None:
        """That of `end`, if there is one."""
        return None if self.end is None else self.end.kl_to_target

    def __repr__(self) -> str:
        if self.end is None:
            return f"<{self.method}: {self.why}>"
        figure = f"{self.end.kl_to_target:.4f} ± {self.error:.1g} nats from π*"
        return f"<{self.method}: {figure}, reward {self.end.reward:.3f}. {self.why}>"


@torch.no_grad()
def predict(route: Route, world: World, target: Target) -> Prediction:
    """`route` has been prepared, so its data, if it has any, is drawn."""
    if type(route) not in _KNOWN or _has_replaced_pieces(route):
        return Prediction("unknown", "The route, or a piece of it, is not the course's own.")
    if isinstance(route, RLOO):
        maths.advantages.check_comparable(route.group)
    try:
        return _Predictor(world, target).of(route)
    except NoEnd as reason:
        return Prediction("no-optimum", str(reason))


def _has_replaced_pieces(route: Any) -> bool:
    pieces = (field for field in fields(route) if callable(field.default))
    return any(getattr(route, field.name) is not field.default for field in pieces)


@dataclass(frozen=True)
class _Predictor:
    world: World
    target: Target

    def of(self, route: Route) -> Prediction:
        if isinstance(route, Rejection):
            why = "The best fit to the kept samples is their own distribution."
            return self._at(kept_logp(route, self.world), "closed-form", why)
        if isinstance(route, Distill):
            logp = self.world.enumeration.flat_logp(route.teacher).double()
            return self._at(logp, "closed-form", "The student becomes its teacher.")
        if self.target.beta == 0:
            raise NoEnd("With β = 0 nothing holds the logits back, so no finite optimum exists.")
        if isinstance(route, DPO):
            scores, change = fitted_scores(route.data, self.world)
            logp = self.target.optimum_for(scores)
            why = "This is π* for the Bradley–Terry reward that fits the pairs best."
            return self._at(logp, "fixed-point", why, change / self.target.beta)
        if isinstance(route, GRPO) and (route.kl_in, route.k) != ("reward", maths.k1):
            return self._grpo(route)
        if isinstance(route, PPO) and route.pretraining is not None and route.pretraining_weight:
            return Prediction("unknown", "The pretraining term pulls it from π*, towards its text.")
        if isinstance(route, PPO) and route.new_critic is not None and route.lam < 1:
            return Prediction(
                "unknown", "With λ below 1, its end depends on how right your critic is."
            )
        if isinstance(route, PPO) and route.target_kl is not None:
            return self._at_kl(route.target_kl)
        why = "Its expected gradient vanishes at π*."
        return self._at(self.target.flat_logp, "closed-form", why)

    def _grpo(self, route: GRPO) -> Prediction:
        if (route.kl_in, route.k) == ("loss", maths.k1):
            raise NoEnd("k1 in the loss has no pull towards π_ref, so no finite optimum exists.")
        if route.kl_in == "reward" or route.k not in BALANCES:
            return Prediction(
                "unknown", "It has no solver: k1 in the reward and k2 or k3 in the loss do."
            )
        first = grpo_end(route, self.world, self.target.beta)
        last_step = abs(self._distance(first.logp) - self._distance(first.previous_logp))
        if first.is_exact:
            why = "Its exact expected gradient was solved for 0."
            return self._at(first.logp, "fixed-point", why, last_step)
        more = (grpo_end(route, self.world, self.target.beta, s) for s in range(1, REPLICATES))
        ends = torch.stack([first.logp, *(end.logp for end in more)])
        spread = statistics.stdev(map(self._distance, ends)) / math.sqrt(REPLICATES)
        why = "A Monte Carlo estimate of its expected gradient was followed to 0."
        mean = ends.logsumexp(0) - math.log(REPLICATES)
        return self._at(mean, "monte-carlo", why, spread + last_step)

    def _at_kl(self, goal: float) -> Prediction:
        try:
            beta = beta_for_kl(self.world, goal)
        except InputError:
            raise NoEnd(
                f"No π* is {goal:g} nats from the reference, so β falls without end."
            ) from None
        why = f"β adapts to {beta:.3g}, whose π* has the KL asked for."
        return self._at(Target(self.world, beta).flat_logp, "fixed-point", why)

    def _distance(self, logp: Flat) -> float:
        rows = self.world.enumeration.rows
        return rows.reduce(maths.kl, logp, self.target.flat_logp).mean().item()

    def _at(self, logp: Flat, method: Method, why: str, error: float = 0.0) -> Prediction:
        end = self.target.measure_flat(logp)
        return Prediction(method, why, end, error, self.world.policy_from(logp))
