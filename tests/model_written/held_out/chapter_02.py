import math

import torch
import torch.nn.functional as F


def beta_for__right(p, goal):
    """Right."""
    return 0.5 / (math.atanh(2 * goal - 1) - math.atanh(2 * p - 1))


def beta_for__ratio_not_odds(p, goal):
    """It uses the ratio of probabilities instead of the ratio of odds, as if Z were 1."""
    return 1 / (math.log(goal) - math.log(p))


def beta_for__one_odds_missing(p, goal):
    """The goal is turned into odds but the reference's p is not."""
    return 1 / math.log(goal / (1 - goal) / p)


def beta_for__log10_and_no_inverse(p, goal):
    """It uses base-10 logarithms, and returns 1 / beta instead of beta."""
    return math.log10(goal * (1 - p)) - math.log10(p * (1 - goal))


def log_z__right(ref_logp, reward, beta):
    """Right."""
    total = torch.full_like(reward[:, 0], -math.inf)
    for lp, r in zip(ref_logp.T, reward.T, strict=False):
        total = torch.logaddexp(total, lp + r / beta)
    return total


def log_z__shift_by_best_reward(ref_logp, reward, beta):
    """It shifts by the best reward even when that response is ruled out, so the sum underflows."""
    best = reward.amax(-1)
    total = torch.einsum("pr,pr->p", ref_logp.exp(), ((reward - best[:, None]) / beta).exp())
    return total.log() + best / beta


def log_z__global_max(ref_logp, reward, beta):
    """It shifts by the whole batch's maximum, so other prompts underflow at small beta."""
    x = ref_logp + reward / beta
    return x.max() + torch.log(torch.sum(torch.exp(x - x.max()), axis=1))


def log_z__log_mean_exp(ref_logp, reward, beta):
    """It subtracts log n, as for a sample mean, although the reference already weights the sum."""
    return torch.logsumexp(ref_logp + reward / beta, 1) - math.log(reward.shape[1])


def target_logp__right(ref_logp, reward, beta):
    """Right."""
    x = torch.add(ref_logp, reward, alpha=1 / beta)
    return -torch.logsumexp(x[:, None, :] - x.amax(-1)[:, None, None], -1) + (
        x - x.amax(-1, keepdim=True)
    )


def target_logp__log_of_softmax(ref_logp, reward, beta):
    """It takes the log of a softmax, which underflows to minus infinity at small beta."""
    return torch.log(F.softmax(ref_logp + reward / beta, dim=1))


def target_logp__reference_tempered(ref_logp, reward, beta):
    """It divides the reference's log-probability by beta along with the reward."""
    return torch.stack(
        [F.log_softmax((lp + r) / beta, 0) for lp, r in zip(ref_logp, reward, strict=False)]
    )


def target_logp__probs_and_wrong_axis(ref_logp, reward, beta):
    """It adds the reference's probabilities instead of their logs, and normalises over prompts."""
    score = ref_logp.exp() + reward / beta
    return score - score.logsumexp(0, keepdim=True)


def safe_kl__right(logp, logq):
    """Right."""
    out = []
    for row_p, row_q in zip(logp.tolist(), logq.tolist(), strict=False):
        pairs = [(a, b) for a, b in zip(row_p, row_q, strict=False) if a > -math.inf]
        if any(b == -math.inf for _, b in pairs):
            out.append(math.inf)
        else:
            out.append(math.fsum(math.exp(a) * (a - b) for a, b in pairs))
    return torch.tensor(out, dtype=logp.dtype)


def safe_kl__drops_either_zero(logp, logq):
    """It also drops responses that only q rules out, so an infinite KL comes out finite."""
    ok = torch.isfinite(logp) & torch.isfinite(logq)
    return (logp.exp() * (logp - logq)).masked_fill(~ok, 0).sum(-1)


def safe_kl__epsilon_in_logs(logp, logq):
    """It adds 1e-8 to both probabilities, which caps the log-ratio where q is tiny or zero."""
    p, q = logp.exp(), logq.exp()
    return torch.sum(p * torch.log((p + 1e-8) / (q + 1e-8)), axis=-1)


def safe_kl__kl_div_backwards(logp, logq):
    """The arguments of F.kl_div are the wrong way round, so it returns KL(q || p)."""
    terms = F.kl_div(logp, logq, log_target=True, reduction="none")
    return torch.where(logq == -math.inf, 0.0, terms).sum(-1)
