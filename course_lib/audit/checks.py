"""Whether a loss's gradient is the true one, and whether it depends on what it should not."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from course_lib.audit.batched_loss import SAME, BatchedLoss, differ, mismatch
from course_lib.audit.expected_gradient import ExpectedGradient, cost_of_a_draw
from course_lib.audit.metric import Metric
from course_lib.audit.probes import INSIDE_CLIP, TOKENS, RatioProbe, uneven_batch
from course_lib.audit.report import Check
from course_lib.audit.solver import EndPoint, Solver
from course_lib.audit.task import Task
from course_lib.core.shapes import Floats
from course_lib.errors import InputError

NAMES = ("gradient", "off-policy", "reward-shift", "padding", "length", "group-size")
SAME_DIRECTION = 0.03  # the share of a gradient that may be left unexplained
SAME_END = 0.02  # as a gap


@dataclass(frozen=True)
class Checker:
    """Each of NAMES is a method."""

    loss: BatchedLoss
    task: Task
    metric: Metric
    end: EndPoint
    is_on_target: bool
    random: np.random.Generator
    tokens: float  # the work that one check may spend on averaging

    def run(self, name: str) -> Check:
        try:
            return getattr(self, name.replace("-", "_"))()
        except InputError as error:
            return Check("not-tested", f"On this check's batches, {error}")

    def gradient(self) -> Check:
        task, worst, worst_noise = self.task, 0.0, 0.0
        half_way = task.normalised((task.reference + task.branch_logp(self.metric.target.logp)) / 2)
        for policy in (half_way, task.perturbed(self.random, 0.7)):
            found, noise = self._mean_gradient(task, policy)
            true = self._weighted(policy, task.true_gradient(policy))
            worst, worst_noise = max((worst, worst_noise), (mismatch(found, true), noise))
        if worst <= SAME_DIRECTION:
            return Check("ok", "Away from the optimum, its expected gradient is J's, up to scale.")
        if worst <= 3 * worst_noise:
            return Check("not-tested", "Its expected gradient is too noisy to compare with J's.")
        return Check(
            "changes-path" if self.is_on_target else "changes-end",
            f"Away from the optimum, up to {worst:.0%} of its expected gradient is not along J's.",
        )

    def off_policy(self) -> Check:
        once = "so it cannot reuse a batch."
        if "old_logp" not in self.loss.adapter.takes:
            return Check("not-tested", f"It does not take `old_logp`, {once}")
        probe = RatioProbe(self.loss.adapter, self.task)
        inside, below, above = probe.inside, probe.below, probe.above
        if probe.at_one[1] and not probe.at_one[0]:
            return Check("changes-path", "A good token gets no gradient, even at a ratio of 1.")
        if not probe.at_one.all():
            return Check("not-tested", "A bad token gets no gradient, even at a ratio of 1.")
        if all((x - 1).abs().max() < 0.01 for x in (inside, below, above)):
            return Check("not-tested", f"Its gradient does not depend on π/π_old, {once}")
        if probe.misuses_ratio:
            return Check(
                "changes-path",
                f"At a ratio π/π_old of {INSIDE_CLIP}, a token's coefficient is multiplied by "
                f"{inside[(inside - INSIDE_CLIP).abs().argmax()]:.2f}, and not by the ratio.",
            )
        bad_steps = {
            "a good token that has become less likely": below[0],
            "a bad token that has become more likely": above[1],
        }
        if cut := " or ".join(token for token, share in bad_steps.items() if share < 0.1):
            return Check("changes-path", f"The clip is wrong: no gradient brings back {cut}.")
        if (above[0] < 0.1) != (below[1] < 0.1):
            return Check("changes-path", "The clip stops a step in one direction only.")
        follows = "Coefficients follow the ratio π/π_old"
        if above[0] < 0.1:
            return Check("ok", f"{follows}, and the clip stops only steps that have gone too far.")
        return Check("ok", f"{follows}, and no gradient is cut off at the ratios tried.")

    def reward_shift(self) -> Check:
        task, batch, adapter = self.task, uneven_batch(self.task), self.loss.adapter
        offsets = (2 + 3 * (torch.arange(len(task.rows))[:, None] % 3)).double()
        what = "A constant added to a prompt's rewards"
        raised = replace(batch, reward=batch.reward + offsets)
        if not differ(adapter.coefficients(batch), adapter.coefficients(raised)):
            return Check("ok", f"{what} changes nothing.")
        shifted = task.reward + offsets * self.metric.reward_range * task.beta
        return self._compared(replace(task, reward=shifted), what)

    def padding(self) -> Check:
        batch, coefficients = uneven_batch(self.task), self.loss.adapter.coefficients
        usual, mask = coefficients(batch) * batch.mask, batch.mask
        junk = (mask - 1) * torch.linspace(1, 3, mask.numel(), dtype=torch.float64).view_as(mask)
        logp, ref_logp = batch.logp + junk, batch.ref_logp + junk / 2
        with_junk = coefficients(replace(batch, logp=logp, old_logp=logp, ref_logp=ref_logp))
        if differ(usual, with_junk * mask):
            return Check("changes-end", "Values under the padding change real tokens' gradients.")
        if differ(with_junk, with_junk * mask):
            return Check("changes-path", "The padding gets a gradient, so a model would learn it.")
        wider = batch.per_token(lambda x: torch.nn.functional.pad(x, (0, TOKENS)))
        if mismatch(coefficients(wider)[..., :TOKENS] * mask, usual) > SAME:
            return Check("changes-end", "More columns of padding change the balance of its terms.")
        return Check("ok", "Neither the padding's width nor its values change its direction.")

    def length(self) -> Check:
        """Tokens that both policies are certain of change no probability, so should not matter."""
        batch, coefficients = uneven_batch(self.task), self.loss.adapter.coefficients
        longer = replace(batch, mask=batch.mask.clone())
        longer.mask[:, ::2] = 1.0
        if mismatch(coefficients(longer) * batch.mask, coefficients(batch) * batch.mask) <= SAME:
            return Check("ok", "A response's coefficients do not depend on its length.")
        task = self.task.lengthened(3 * self.random.integers(2, size=len(self.task.path)))
        return self._compared(task, "Lengthening some responses with tokens that are certain")

    def group_size(self) -> Check:
        if self.end.collapsed:
            return Check("not-tested", "It has no end point to compare.")
        other = 2 if self.task.group > 2 else 8
        same = Check("ok", f"It ends in the same place with groups of {other}.")
        return self._moved_by(replace(self.task, group=other), f"Using groups of {other}", same)

    def _compared(self, changed: Task, what: str) -> Check:
        """For a change that is known to show in a single batch's gradient."""
        policy = changed.perturbed(self.random, 0.7)
        before, noise_before = self._mean_gradient(self.task, policy)
        after, noise_after = self._mean_gradient(changed, policy)
        if mismatch(after, before) > max(SAME_DIRECTION, 2 * math.hypot(noise_before, noise_after)):
            unmoved = Check("changes-path", f"{what} changes its expected gradient.")
        else:
            unmoved = Check("ok", f"{what} changes its noise, but hardly its expected direction.")
        return unmoved if self.end.collapsed else self._moved_by(changed, what, unmoved)

    def _moved_by(self, task: Task, what: str, if_not: Check) -> Check:
        moved = Solver(self.loss, self.metric, self.random).solve(task, self.tokens, near=self.end)
        gap = self.metric.gap(moved.logp, self.end.logp)
        noise = math.hypot(moved.noise(self.metric), self.end.noise(self.metric))
        if moved.collapsed or gap > max(SAME_END, 3 * noise):
            nats = self.metric.target.measure_logp(moved.logp).kl_to_target
            return Check("changes-end", f"{what} moves its end, to about {nats:.2g} nats from π*.")
        if gap > 3 * SAME_END and not if_not.failed:
            return Check("not-tested", f"{what} may move its end: the noise is too large to tell.")
        return if_not

    def _mean_gradient(self, task: Task, policy: Floats) -> tuple[Tensor, float]:
        """The mean of four estimates, and its standard error as a share of its size."""
        fewest = self.loss.fewest_draws
        affordable = self.tokens / cost_of_a_draw(self.loss, task) / 8
        draws = fewest * int(np.clip(affordable / fewest, 1, 16))
        gradients = (ExpectedGradient(self.loss, task, draws, self.random) for _ in range(4))
        estimates = torch.stack([self._weighted(policy, at(policy)) for at in gradients])
        mean = estimates.mean(0)
        return mean, (estimates.std(0).norm() / 2 / mean.norm()).nan_to_num().item()

    def _weighted(self, policy: Floats, gradient: Floats) -> Tensor:
        """Scaled so that angles between gradients are those of the Fisher metric."""
        return torch.from_numpy(gradient * np.sqrt(self.task.visits(policy)))
