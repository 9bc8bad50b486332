"""Audit OpenRLHF's KL penalty and SkyRL's MaxRL, with their own code.

pip install --no-deps --ignore-requires-python --target ../other-site openrlhf==0.11.2 skyrl==0.4.0
PYTHONPATH=../other-site python benchmarks/other_libraries.py

Their modules import DeepSpeed and Ray, so the definitions are compiled from the installed source.
"""

import __future__

import ast
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import distribution, version
from pathlib import Path
from types import SimpleNamespace as Space
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from course_lib.audit import audit_loss
from course_lib.audit.adapter import Loss
from course_lib.audit.without_kl import WithoutKL
from course_lib.cli.output import print_table
from course_lib.core.randomness import seeded
from course_lib.exact import Target
from course_lib.worlds.hard import hard_world

OPENRLHF_FILES = ["models/utils.py", "models/loss.py", "trainer/ppo_utils/length_penalty.py"]
OPENRLHF_FILES += ["trainer/ppo_utils/experience_maker.py"]
GROUP = 8


def definitions(package: str, files: list[str], wanted: Callable[[str], bool]) -> Any:
    names = {"torch": torch, "nn": torch.nn, "itertools": itertools, "defaultdict": defaultdict}
    # SkyRL's registry lives in a Ray actor.
    names |= {"AdvantageEstimator": Space(MAXRL=0), "register_advantage_estimator": lambda _: same}
    for file in files:
        path = Path(str(distribution(package).locate_file(f"{package}/{file}")))
        body = ast.parse(path.read_bytes()).body
        kept = [node for node in body if hasattr(node, "name") and wanted(node.name)]
        exec(
            compile(ast.Module(kept, []), path, "exec", __future__.annotations.compiler_flag), names
        )
    return Space(**names)


def same(function: Any) -> Any:
    return function


class OpenRlhf:
    """With its defaults: k1 in the reward, and a mean over the tokens."""

    def __init__(self, estimator: str) -> None:
        self.__name__ = self._estimator = estimator
        self._code = definitions("openrlhf", OPENRLHF_FILES, lambda name: True)

    def advantages(
        self, old_logp: Tensor, ref_logp: Tensor, mask: Tensor, reward: Tensor, beta: float
    ) -> Tensor:
        args = Space(
            algo=Space(advantage=Space(estimator=self._estimator, gamma=1.0, no_std_norm=False)),
            rollout=Space(n_samples_per_prompt=reward.shape[1]),
            reward=Space(clip_range=(-10, 10)),
        )
        experience = Space(
            index=range(reward.numel()),
            rewards=reward.flatten(),
            kl=self._code.compute_approx_kl(old_logp, ref_logp).flatten(0, 1),
            action_mask=mask.flatten(0, 1),
            info={},
        )
        models = [None] * 4
        maker = self._code.RemoteExperienceMaker(*models, Space(value=beta), Space(args=args), None)
        maker.compute_advantages_and_returns([experience])
        return experience.advantages.view_as(mask) * mask

    def __call__(
        self,
        logp: Tensor,
        old_logp: Tensor,
        ref_logp: Tensor,
        mask: Tensor,
        reward: Tensor,
        beta: float,
    ) -> Tensor:
        advantages = self.advantages(old_logp, ref_logp, mask, reward, beta)
        tensors = (x.flatten(0, 1) for x in (logp, old_logp, advantages, mask))
        return self._code.PolicyLoss()(*tensors)[0]


def kl_after_the_baseline() -> None:
    world, rows = hard_world(), []
    beta = world.defaults.beta
    policy = world.policy_from(Target(world, beta).logp)
    with seeded(0), torch.no_grad():
        batch = policy.sample(list(world.prompts) * 100, GROUP)
        tensors = policy.logp(batch), world.reference.logp(batch), batch.mask, world.reward(batch)
    for estimator in ("rloo", "dr_grpo", "group_norm"):
        loss = OpenRlhf(estimator)
        size = loss.advantages(*tensors, beta)[batch.mask > 0].square().mean().sqrt().item()
        report = audit_loss(loss, world, group=GROUP, steps=0)
        ends = [report.kl_to_target, report.error, report.effective_beta]
        rows.append([estimator, size, "collapses" if report.collapses else report.verdict, *ends])
    headings = ["estimator", "advantages at π*, RMS", "verdict", "nats", "error", "nearest β"]
    print_table(f"OpenRLHF {version('openrlhf')}, at β = {beta}:", headings, rows)


def skyrl_maxrl() -> Loss:
    file, name = "backends/skyrl_train/utils/ppo_utils.py", "compute_maxrl_advantage"
    estimate = getattr(definitions("skyrl", [file], name.__eq__), name)

    def maxrl(logp: Tensor, mask: Tensor, reward: Tensor) -> Tensor:
        prompt = [row // reward.shape[1] for row in range(reward.numel())]
        advantages, _ = estimate(reward.reshape(-1, 1), mask.flatten(0, 1), prompt)
        return -(advantages * logp.flatten(0, 1)).sum()

    return maxrl


def weight(success: float, order: int) -> float:
    """The slope of MaxRL's objective, Σ pass@k / k for k up to `order`, scaled to 1 at 0.5."""
    return sum((1 - success) ** k for k in range(order)) / sum(0.5**k for k in range(order))


def order_of_maxrl() -> None:
    rows = []
    for group in (2, 4, 8):
        found = audit_loss(skyrl_maxrl(), beta=0, group=group, steps=0).without_kl
        assert isinstance(found, WithoutKL)
        misfits = [
            max(abs(at.weight - weight(at.success, order)) for at in found.prompt_weight)
            for order in (group - 1, group)
        ]
        rows.append([group, found.prompt_weight[0].weight, *(f"{x:.1e}" for x in misfits)])
    headings = ["group", "weight at p = 0.1", "misfit to order G − 1", "misfit to order G"]
    print_table(f"SkyRL {version('skyrl')}, MaxRL:", headings, rows)


if __name__ == "__main__":
    order_of_maxrl()
    kl_after_the_baseline()
