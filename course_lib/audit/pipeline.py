"""An audit from start to end, and the same as an assertion."""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np
from tqdm import tqdm

from course_lib.audit import sampler
from course_lib.audit.adapter import Loss, LossAdapter
from course_lib.audit.batched_loss import BatchedLoss
from course_lib.audit.checks import NAMES, Checker
from course_lib.audit.diagnosis import diagnose
from course_lib.audit.metric import Metric
from course_lib.audit.probes import Probe
from course_lib.audit.report import Audit
from course_lib.audit.solver import Solver
from course_lib.audit.summary import summarise
from course_lib.audit.task import Task
from course_lib.audit.verdict import Uncertainty, judge
from course_lib.core import World
from course_lib.core.problem import check_finite
from course_lib.core.settings import check_between, check_choice, check_count, check_positive
from course_lib.errors import InputError
from course_lib.exact import Target
from course_lib.tree.prefix_tree import tree_of
from course_lib.worlds import toy_world

MAX_TOKENS = 5_000_000  # prompts × responses × tokens × group
MAX_RANGE = 1e6  # the range of r/β
TOKENS_FOR_THE_END, TOKENS_FOR_A_CHECK = 25e6, 3e6  # spent on averaging, at an effort of 1


def audit_loss(
    loss: Loss,
    world: World | None = None,
    *,
    beta: float | None = None,
    group: int | None = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: bool = False,
) -> Audit:
    """Where `loss` would take a policy that can be any distribution, and what else it gets wrong.

    `loss` returns a scalar to minimise. It is called by keyword, with those that it names of:

    logp                 (prompt, group, token)   the policy's; it carries the gradient
    old_logp, ref_logp   (prompt, group, token)   the sampling policy's, and the reference's
    mask                 (prompt, group, token)   1.0 on real tokens, and 0.0 on padding
    reward               (prompt, group)
    beta                 a float

    `world` is any counted world, and the toy unless given. Settings left out are the world's.
    `effort` multiplies the work spent on averaging, for a loss whose expected gradient is noisy.
    """
    adapter, world = LossAdapter(loss), toy_world() if world is None else world
    check_between("effort", effort, 0.01, 1000)
    random = np.random.default_rng(check_count("seed", seed, least=0))
    group = world.defaults.group if group is None else group
    task, metric = _prepare(world, world.defaults.beta_unless(beta), group)
    policy = task.perturbed(random, 0.5)
    responses = sampler.draw(task, policy, random.random((6, len(task.rows), group)))
    batched = BatchedLoss(adapter, sampler.inputs(task, policy, responses))

    with tqdm(desc="Auditing", total=1 + len(NAMES), leave=False, disable=not progress) as bar:
        end = Solver(batched, metric, random).solve(task, effort * TOKENS_FOR_THE_END)
        found = judge(end.logp, Uncertainty(end.noise(metric), diverged=end.collapsed), metric)
        bar.update()
        on_target, tokens, checks = found.kind == "target", effort * TOKENS_FOR_A_CHECK, {}
        checker = Checker(batched, task, metric, end, on_target, random, tokens)
        for name in NAMES:
            checks[name] = checker.run(name)
            bar.update()

    verdict, summary = summarise(found, end, metric)
    if batched.mode == "merged" and batched.mixes_prompts and not on_target:
        summary += " Its statistics were taken over a large batch."
    report = Audit(
        loss=adapter.name,
        beta=task.beta,
        group=task.group,
        verdict=verdict,
        summary=summary,
        effective_beta=found.beta,
        effective_beta_by_prompt=dict(zip(world.prompts, found.betas.tolist(), strict=True)),
        end=metric.target.measure_logp(end.logp),
        error=end.error(metric),
        collapses=found.kind == "collapse",
        checks=checks,
        causes=(),
        policy=metric.target.world.policy_from(end.logp),
        world=world,
    )
    return diagnose(Probe(adapter, task, max(4, task.group), report))


def assert_aims_at_target(
    loss: Loss,
    world: World | None = None,
    *,
    beta: float | None = None,
    group: int | None = None,
    also: Collection[str] | Literal["all"] = (),
    effort: float = 1.0,
) -> Audit:
    """For a test suite: raise an AssertionError, with the report, unless the verdict is "target".

    `also` names checks that must pass too: gradient, off-policy, reward-shift, padding, length,
    group-size. "all" asks that none fails, and allows those that do not apply.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    required = NAMES if also == "all" else [also] if isinstance(also, str) else also
    for name in required:
        check_choice("Each of `also`", name, NAMES)
    report = audit_loss(loss, world, beta=beta, group=group, effort=effort)
    passing = ("ok", "not-tested") if also == "all" else ("ok",)
    failed = [name for name in required if report.checks[name].outcome not in passing]
    if report.verdict != "target":
        raise AssertionError(str(report))
    if failed:
        raise AssertionError(f"It aims at π*, but does not pass: {', '.join(failed)}.\n\n{report}")
    return report


def _prepare(world: World, beta: float, group: int) -> tuple[Task, Metric]:
    target, tree = Target(world, check_positive("beta (β)", beta)), tree_of(world)
    size = math.prod(tree.layout.shape) * tree.depth * check_count("group", group)
    if size > MAX_TOKENS:
        raise InputError(
            f"Too large to audit: prompts × responses × tokens × group is {size:,}, and the limit "
            f"is {MAX_TOKENS:,}. Use fewer prompts or a smaller group."
        )
    check_finite(target.rewards[target.ref_logp.isfinite()])
    metric = Metric(target)
    if metric.reward_range == 0:
        raise InputError(
            "Each prompt's responses all have the same reward, so π* is the reference at any β, "
            "and this task cannot tell one loss from another."
        )
    if not 1 / MAX_RANGE <= metric.reward_range <= MAX_RANGE:
        raise InputError(
            f"The rewards span {metric.reward_range:.3g} times β. An audit needs from "
            f"{1 / MAX_RANGE:g} to {MAX_RANGE:g}: choose a β nearer their scale."
        )
    return Task.of(world, target, group), metric
