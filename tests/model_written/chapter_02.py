import functools
import math

import torch
import torch.nn.functional as F


def beta_for__right(p, goal):
    """Right."""
    return 0.5 / (math.atanh(2 * goal - 1) - math.atanh(2 * p - 1))


def beta_for__inverse(p, goal):
    """It returns 1 / beta."""
    return math.log(goal * (1 - p) / (p * (1 - goal)))


def beta_for__chances_not_odds(p, goal):
    """It uses the ratio of the probabilities instead of the ratio of the odds."""
    return 1 / (math.log(goal) - math.log(p))


def beta_for__log2_and_flipped(p, goal):
    """It uses base-2 logs and also subtracts the log-odds the wrong way round."""
    return 1 / (math.log2(p / (1 - p)) - math.log2(goal / (1 - goal)))


def log_z__right(ref_logp, reward, beta):
    """Right."""
    return functools.reduce(torch.logaddexp, (ref_logp + reward / beta).unbind(-1))


def log_z__shift_by_best_reward(ref_logp, reward, beta):
    """It shifts by the top reward even if that is ruled out, and underflows."""
    top = reward.amax(-1, keepdim=True)
    return (ref_logp + (reward - top) / beta).exp().sum(-1).log() + top[:, 0] / beta


def log_z__global_max(ref_logp, reward, beta):
    """It shifts by one maximum for all prompts, so other prompts underflow at small beta."""
    x = ref_logp + reward / beta
    return x.max() + torch.log(torch.exp(x - x.max()).sum(1))


def log_z__beta_on_both_and_mean(ref_logp, reward, beta):
    """It divides ref_logp by beta too, and also takes a mean instead of a sum."""
    return torch.logsumexp((ref_logp + reward) / beta, 1) - math.log(reward.shape[1])


def target_logp__right(ref_logp, reward, beta):
    """Right."""
    x = ref_logp.double() + reward.double() / beta
    return torch.stack([row - row.logcumsumexp(0)[-1] for row in x]).to(ref_logp.dtype)


def target_logp__softmax_then_log(ref_logp, reward, beta):
    """It takes the log of a softmax, which underflows to -inf at small beta."""
    return F.softmax(ref_logp + reward / beta, dim=-1).log()


def target_logp__normalised_before_ref(ref_logp, reward, beta):
    """It normalises the rewards alone and adds the reference afterwards."""
    return ref_logp + F.log_softmax(reward / beta, -1)


def target_logp__probs_and_times_beta(ref_logp, reward, beta):
    """It adds the reference's probabilities, not logs, and multiplies by beta."""
    return torch.log_softmax(ref_logp.exp() + beta * reward, -1)


def safe_kl__right(logp, logq):
    """Right."""
    out = []
    for ps, qs in zip(logp.tolist(), logq.tolist(), strict=False):
        live = [(a, b) for a, b in zip(ps, qs, strict=False) if a > -math.inf]
        if any(b == -math.inf for _, b in live):
            out.append(math.inf)
        else:
            out.append(math.fsum(math.exp(a) * (a - b) for a, b in live))
    return torch.tensor(out, dtype=logp.dtype)


def safe_kl__drops_q_zeros(logp, logq):
    """It also drops the terms where only q is zero, whose KL should be infinite."""
    keep = logp.isfinite() & logq.isfinite()
    return (logp.exp() * (logp - logq)).masked_fill(~keep, 0).sum(-1)


def safe_kl__eps_in_logs(logp, logq):
    """It adds 1e-8 inside both logs, so tiny or zero q gives too small a KL."""
    p, q = logp.exp(), logq.exp()
    return (p * torch.log((p + 1e-8) / (q + 1e-8))).sum(-1)


def safe_kl__kl_div_argument_order(logp, logq):
    """It passes kl_div its arguments in reading order and gets KL(q || p)."""
    terms = F.kl_div(logp, logq, log_target=True, reduction="none")
    return torch.where(logq == -math.inf, 0.0, terms).sum(-1)
