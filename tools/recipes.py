"""Published recipes, written from their descriptions. `python -m tools.recipes` audits them all,
and rewrites the table in docs/audit.md."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from course_lib.audit import Audit, audit_loss
from course_lib.audit.adapter import Loss
from course_lib.core import Batch, World
from course_lib.files import write_whole
from course_lib.maths import (
    clipped_loss,
    k1,
    k2,
    k3,
    kl_term,
    leave_one_out,
    mean_over_tokens,
    whiten,
)
from course_lib.maths.estimators import Estimator, Use
from course_lib.worlds import toy_world
from tools import ROOT

PAGE = ROOT / "docs/audit.md"
TABLE = re.compile(r"^\| Recipe \|.*?\n(?=\n|\Z)", re.M | re.S)


def rloo(logp: Tensor, ref_logp: Tensor, mask: Tensor, reward: Tensor, beta: float) -> Tensor:
    log_ratio = ((logp.detach() - ref_logp) * mask).sum(-1)
    return -(leave_one_out(reward - beta * log_ratio) * (logp * mask).sum(-1)).mean()


def per_response(values: Tensor, mask: Tensor) -> Tensor:
    return ((values * mask).sum(-1) / mask.sum(-1)).mean()


def by_a_constant(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).mean()


def grpo(
    logp: Tensor,
    old_logp: Tensor,
    ref_logp: Tensor,
    mask: Tensor,
    reward: Tensor,
    beta: float,
    by_std: bool = True,
    average: Callable[[Tensor, Tensor], Tensor] = per_response,
    kl_scale: float = 1.0,
) -> Tensor:
    advantage = reward - reward.mean(-1, keepdim=True)
    if by_std:
        advantage = advantage / (reward.std(-1, correction=0, keepdim=True) + 1e-6)
    surrogate = clipped_loss((logp - old_logp).exp(), advantage[..., None], 0.2)
    return average(surrogate + kl_scale * beta * k3(logp - ref_logp), mask)


def reinforce_plus_plus(
    logp: Tensor, old_logp: Tensor, ref_logp: Tensor, mask: Tensor, reward: Tensor, beta: float
) -> Tensor:
    to_come = ((old_logp - ref_logp) * mask).flip(-1).cumsum(-1).flip(-1)
    advantage = whiten(reward[..., None] - beta * to_come, mask)
    return mean_over_tokens(clipped_loss((logp - old_logp).exp(), advantage, 0.2), mask)


def with_kl(k: Estimator, use: Use, per_token: bool) -> Loss:
    """RLOO on the reward alone, so that the KL term is all that differs."""

    def loss(logp: Tensor, ref_logp: Tensor, mask: Tensor, reward: Tensor, beta: float) -> Tensor:
        whole, ref_whole = (logp * mask).sum(-1), (ref_logp * mask).sum(-1)
        if not per_token:
            penalty = kl_term(k, use, whole, ref_whole)
        elif use == "reward":
            penalty = (k(logp - ref_logp).detach() * mask).sum(-1) * whole
        else:
            penalty = (kl_term(k, use, logp, ref_logp) * mask).sum(-1)
        return (beta * penalty - leave_one_out(reward) * whole).mean()

    return loss


def recipes() -> Iterator[tuple[str, Loss]]:
    yield "RLOO", rloo
    yield "REINFORCE++", reinforce_plus_plus
    yield "GRPO", grpo
    yield "Dr. GRPO, with GRPO's KL", partial(grpo, by_std=False, average=by_a_constant)
    yield "DAPO's normalisation, with GRPO's KL", partial(grpo, average=mean_over_tokens)
    yield "Dr. GRPO, with no KL", partial(grpo, by_std=False, average=by_a_constant, kl_scale=0.0)
    yield "DAPO's normalisation, with no KL", partial(grpo, average=mean_over_tokens, kl_scale=0.0)
    uses: dict[Use, str] = {
        "reward": "in the reward",
        "loss": "in the loss",
        "weighted-loss": "× the ratio in the loss",
    }
    for use, where in uses.items():
        for k in (k3,) if use == "weighted-loss" else (k1, k2, k3):
            for per_token in (False, True):
                yield (
                    f"{k.__name__} {where}, per {'token' if per_token else 'response'}",
                    with_kl(k, use, per_token),
                )


def with_partial_credit(toy: World) -> World:
    def reward(batch: Batch) -> Tensor:
        misses = [
            [abs(sum(map(int, text.split())) - int(prompt.split()[-1])) for text in group]
            for prompt, group in zip(batch.prompts, toy.decode(batch), strict=True)
        ]
        return 1 / (1 + torch.tensor(misses, dtype=torch.float64))

    return toy.with_reward(reward)


def _ending(report: Audit) -> str:
    if report.verdict == "target":
        return "**π\\***"
    if report.collapses or report.verdict == "inconclusive":
        return "collapses" if report.collapses else report.verdict
    distance = f"{report.kl_to_target:.2g}" + (
        f" ± {report.error:.1g}" if report.error > report.kl_to_target / 100 else ""
    )
    low, *_, high = sorted(report.effective_beta_by_prompt.values())
    return distance + (
        f"; β from {low:.2f} to {high:.2f}" if report.verdict == "other-beta" else ""
    )


def table() -> str:
    toy = toy_world()
    lines = ["| Recipe | Right or wrong | Partial credit | Causes named |", "|---|---|---|---|"]
    for name, loss in recipes():
        reports = [audit_loss(loss, world) for world in (toy, with_partial_credit(toy))]
        causes = ", ".join(
            dict.fromkeys(cause.name for report in reports for cause in report.causes)
        )
        lines.append(f"| {name} | {' | '.join(map(_ending, reports))} | {causes} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    fresh = table()
    write_whole(PAGE, TABLE.sub(lambda _: fresh, PAGE.read_text(encoding="utf-8")))
    print(fresh)
