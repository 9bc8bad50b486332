"""The known bugs, each with its detector, its explanation and its fix. Reports keep this order."""

import math
from dataclasses import replace

from torch import Tensor

from course_lib.audit.diagnosis import cause
from course_lib.audit.probes import FITS, LOG_RATIOS, TOKENS, KLTerm, Probe
from course_lib.maths import k2, k3

KL_IN_REWARD = (
    "subtract `beta * ((logp.detach() - ref_logp) * mask).sum(-1)` from the reward before "
    "computing advantages, and drop the other KL term."
)
BOTH_PRODUCTS = "take the minimum of `ratio * advantage` and `clipped_ratio * advantage`."


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True).expand_as(x)


def _to_go(x: Tensor) -> Tensor:
    return x.flip(-1).cumsum(-1).flip(-1)


def _in_reward(k: KLTerm) -> list[KLTerm]:
    return [k, lambda x: k(_total(x)), lambda x: _total(k(x)), lambda x: _to_go(k(x))]


# What each kind of KL term subtracts from a token's coefficient, given the log-ratios x.
K1_PER_TOKEN: list[KLTerm] = [lambda x: x]
K3_PER_TOKEN: list[KLTerm] = [lambda x: -(-x).expm1(), lambda x: x.expm1()]
K3_IN_LOSS: list[KLTerm] = [*K3_PER_TOKEN, lambda x: -(-_total(x)).expm1()]
K2_OR_K3_IN_REWARD = _in_reward(k2) + _in_reward(k3)


@cause("end", "multiply the advantage by `logp`, or by a ratio that carries its gradient.")
def reward_has_no_gradient(probe: Probe) -> Tensor | bool:
    """The reward does not change the gradient."""
    return not probe.credit.any() and not probe.effect(probe.batch, reward=2 * probe.spread).any()


@cause("end", "negate the loss or the advantage, since a loss is minimised.", explains=["kl-sign"])
def reward_descended(probe: Probe) -> Tensor | bool:
    """A higher reward makes a response less likely."""
    return probe.credit.sum() < 0


@cause("end", "give each token the sum of the rewards from there to the end.")
def reward_instead_of_return(probe: Probe) -> Tensor | bool:
    """Only a response's last token gets credit for its reward."""
    return probe.credit.any() and not probe.credit[:-1].any()


@cause("end", "look for a mask or a slice that is shifted by one.")
def token_without_credit(probe: Probe) -> Tensor | bool:
    """One of a response's real tokens gets no credit for its reward."""
    return probe.credit[:-1].any() and not probe.credit.all()


@cause("end", "compare it with the policy that drew the batch: `(logp - old_logp).exp()`.")
def ratio_to_the_reference(probe: Probe) -> Tensor | bool:
    """The importance ratio compares the policy with the reference."""
    moved = replace(probe.batch, ref_logp=probe.batch.ref_logp - 0.1)
    growth = probe.effect(moved, reward=probe.spread / 100).sum() / probe.credit.sum()
    return abs(growth - math.exp(0.1)) < 0.01


@cause("end", "drop the division, or move the KL into the reward so that both are divided.")
def divided_by_std(probe: Probe) -> Tensor | bool:
    """The reward is divided by its std, and the KL term is not. That multiplies β by the std."""
    return probe.std_effect(prompts=slice(None)) > 2


@cause("end", "take the statistics within each prompt's own group.")
def normalised_across_prompts(probe: Probe) -> Tensor | bool:
    """One prompt's rewards rescale another's advantages."""
    return divided_by_std(probe) and probe.std_effect(prompts=slice(1, None)) > 1.2


@cause("end", "penalise `logp - ref_logp`.", explains=["entropy-term"])
def reference_left_out(probe: Probe) -> Tensor | bool:
    """The penalty is on log π alone, which rewards entropy and ignores the reference."""
    return not probe.kl_effect.any() and probe.logp_effect.any()


@cause("end", KL_IN_REWARD, explains=["kl-has-no-gradient"])
def k1_in_loss(probe: Probe) -> Tensor | bool:
    """The plain log-ratio is differentiated. That pushes every sampled token down alike, which
    averages to nothing, although the logged KL is right."""
    return kl_has_no_gradient(probe) and probe.depends_on_beta(probe.batch)


@cause("end", KL_IN_REWARD)
def kl_has_no_gradient(probe: Probe) -> Tensor | bool:
    """The distance from the reference does not change the gradient. The KL term is missing, or it
    is a loss computed from detached values."""
    return not probe.kl_effect.any() and not probe.logp_effect.any()


@cause("end", "detach the log-ratio inside the reward, and remove any entropy term.")
def entropy_term(probe: Probe) -> Tensor | bool:
    """A token's coefficient depends on log π itself, beyond its ratio to the reference. That is an
    entropy bonus, or an advantage that was not detached."""
    return probe.logp_effect.norm() > FITS * probe.kl_effect.norm()


@cause("end", "swap the sign of the KL term, or the order of `logp - ref_logp`.")
def kl_sign(probe: Probe) -> Tensor | bool:
    """The policy is rewarded for leaving the reference."""
    return probe.kl_fits([_total, _to_go, *K1_PER_TOKEN, *K3_IN_LOSS, *K2_OR_K3_IN_REWARD], (-1,))


@cause("end", KL_IN_REWARD)
def k3_in_loss(probe: Probe) -> Tensor | bool:
    """k3 is differentiated. Its value estimates KL(π ‖ π_ref), but its gradient is that of the
    forward KL(π_ref ‖ π)."""
    return probe.kl_fits(K3_IN_LOSS)


@cause("end", KL_IN_REWARD)
def per_token_kl(probe: Probe) -> Tensor | bool:
    """Each token is penalised for its own log-ratio only, and not for those of the later tokens
    that it leads to."""
    return probe.kl_fits(K1_PER_TOKEN + K3_PER_TOKEN)


@cause("end", KL_IN_REWARD)
def estimator_in_reward(probe: Probe) -> Tensor | bool:
    """k2 or k3 is subtracted from the reward. There, only the plain log-ratio gives the KL's
    gradient."""
    return probe.kl_fits(K2_OR_K3_IN_REWARD)


@cause("end", "take the KL coefficient from an argument that is named `beta`.")
def beta_ignored(probe: Probe) -> Tensor | bool:
    """Changing `beta` does not change the gradient."""
    moved = replace(probe.batch, ref_logp=probe.batch.ref_logp.clone())
    moved.ref_logp[0, 0] -= LOG_RATIOS[-1]
    moved = replace(moved, reward=moved.reward / 100)
    return probe.kl_effect.any() and not probe.depends_on_beta(moved)


@cause(
    "end",
    "sum the log-ratios over the tokens.",
    explains=["divided-by-length", "length-in-one-term"],
)
def kl_averaged_over_tokens(probe: Probe) -> Tensor | bool:
    """The KL penalty is a mean over a response's tokens, so β is divided by its length."""
    half, whole = (probe.kl_weight(probe.batch.truncated(n), slice(1)) for n in (2, TOKENS))
    return probe.kl_effect.any() and half > 1.5 * whole


@cause("end", "raise β or the clamp, or use a KL term that needs none.")
def kl_clamped(probe: Probe) -> Tensor | bool:
    """The KL term is clamped, so it stops acting on a token that has become unlikely enough."""
    near, far = (probe.effect(probe.batch, ref_logp=n * LOG_RATIOS[0]).norm() for n in (1, 6))
    return far < 0.1 * near


@cause("end", "leave each response out of its own baseline, or move the KL into the reward.")
def own_reward_in_baseline(probe: Probe) -> Tensor | bool:
    """A response's own reward is in its baseline, which scales the reward's gradient by (G − 1)/G
    and leaves the KL's alone."""
    if not probe.report.checks["group-size"].failed:
        return False
    probes = (replace(probe, group=group) for group in (4, 8))
    small, large = (each.kl_weight(each.batch, slice(1)) for each in probes)
    return abs(small / large - (7 / 8) / (3 / 4)) < 0.01


@cause(
    "length",
    "sum over a response's tokens. If you must divide, divide the finished loss by one number.",
    explains=["terms-scaled-unequally"],
)
def divided_by_length(probe: Probe) -> Tensor | bool:
    """Something is averaged over a response's own tokens, so a long one's tokens count for less."""
    return probe.length_effect() > 1.6


@cause(
    "length",
    "detach the advantage, and reduce every term in the same way.",
    explains=["terms-scaled-unequally"],
)
def length_in_one_term(probe: Probe) -> Tensor | bool:
    """The number of tokens reaches one term of the gradient and not the others."""
    return not divided_by_length(probe)


@cause(None, "use a larger group, or another baseline.")
def group_of_one(probe: Probe) -> Tensor | bool:
    """With one response to a prompt, a baseline from its own group cancels the reward."""
    return probe.report.group == 1 and math.isinf(probe.report.effective_beta)


@cause(
    "end",
    "look for a KL that is counted twice, a missing ½, a sum in one term where the other has a "
    "mean, or a filter or a scale on the rewards.",
    last_resort=True,
)
def terms_scaled_unequally(probe: Probe) -> Tensor | bool:
    """The KL term has the right form, but the wrong weight beside the reward."""
    return probe.report.verdict == "other-beta"


@cause("reward-shift", "subtract each group's own mean first.")
def reward_level_matters(_: Probe) -> Tensor | bool:
    """A prompt's level of reward reaches the gradient, as when a reward is clipped, or divided by
    something, before its own group's mean is subtracted."""
    return True


@cause(
    "padding",
    "multiply by `mask` before every sum over tokens, and do not divide one term by the padded "
    "width.",
)
def padding_counted(_: Probe) -> Tensor | bool:
    """Something is summed or averaged without the mask."""
    return True


@cause(
    "off-policy",
    "apply a bound on the loss only where the advantage is negative.",
    explains=["ratio-misused", "min-before-advantage", "clip-without-min"],
)
def winner_without_gradient(probe: Probe) -> Tensor | bool:
    """A response with a positive advantage is not made more likely."""
    return not probe.ratio.at_one[0]


@cause(
    "off-policy",
    "use `(logp - old_logp).exp()` once, in place of `logp`.",
    explains=["min-before-advantage", "clip-without-min"],
)
def ratio_misused(probe: Probe) -> Tensor | bool:
    """A token's coefficient is not multiplied by π/π_old."""
    return probe.ratio.misuses_ratio


@cause("off-policy", BOTH_PRODUCTS, explains=["clip-without-min"])
def min_before_advantage(probe: Probe) -> Tensor | bool:
    """The smaller ratio is chosen before it is multiplied by the advantage, which is the wrong
    branch when the advantage is negative."""
    return probe.ratio.above[1] < 0.1 and probe.ratio.below.min() > 0.1


@cause("off-policy", BOTH_PRODUCTS)
def clip_without_min(probe: Probe) -> Tensor | bool:
    """The clip also cuts off the gradient that would undo a bad step."""
    return probe.ratio.below[0] < 0.1 or probe.ratio.above[1] < 0.1
