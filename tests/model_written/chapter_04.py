import math

import torch


def partial_leave_one_out__right(reward, scored):
    """Right."""
    out = torch.zeros_like(reward)
    for p, i in scored.nonzero().tolist():
        others = [reward[p, j] for j in range(reward.shape[1]) if j != i and scored[p, j]]
        if others:
            out[p, i] = reward[p, i] - sum(others) / len(others)
    return out


def partial_leave_one_out__lone_keeps_reward(reward, scored):
    """The only scored response of a group keeps its raw reward instead of 0."""
    r = reward.masked_fill(scored == 0, 0)
    n = scored.sum(-1, keepdim=True)
    return (r - (r.sum(-1, keepdim=True) - r) / (n - 1).clamp(min=1)) * scored


def partial_leave_one_out__nanmean_includes_self(reward, scored):
    """The baseline is the mean of all scored responses, its own included."""
    r = reward.masked_fill(scored == 0, math.nan)
    return (r - r.nanmean(-1, keepdim=True)).nan_to_num(0.0)


def partial_leave_one_out__times_mask_and_full_count(reward, scored):
    """It masks by multiplying, so NaN spreads, and also divides by G - 1."""
    r, g = reward * scored, reward.shape[1]
    others = r @ (1 - torch.eye(g, dtype=r.dtype)) / (g - 1)
    return (r - others) * scored * (scored.sum(1, keepdim=True) > 1)


def reinforce_loss__right(logp, ref_logp, reward, baseline, beta):
    """Right."""
    with torch.no_grad():
        cost = baseline.unsqueeze(1) + beta * (logp - ref_logp) - reward
    return torch.einsum("pg,pg->", cost, logp) / logp.numel()


def reinforce_loss__detaches_the_reference(logp, ref_logp, reward, baseline, beta):
    """It detaches ref_logp and the baseline, but not logp in the advantage."""
    a = reward - beta * (logp - ref_logp.detach()) - baseline.detach()[:, None]
    return -(a * logp).mean()


def reinforce_loss__ratio_surrogate(logp, ref_logp, reward, baseline, beta):
    """It uses exp(logp - logp.detach()), so the gradient is right but not the value."""
    a = (reward - beta * (logp - ref_logp) - baseline[:, None]).detach()
    return -(a * torch.exp(logp - logp.detach())).mean()


def reinforce_loss__kl_moved_to_loss(logp, ref_logp, reward, baseline, beta):
    """It moves k1 out of the advantage and adds it to the loss as its own term."""
    return -((reward - baseline[:, None]) * logp).mean() + beta * (logp - ref_logp).mean()
