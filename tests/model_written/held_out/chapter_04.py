import math

import torch


def partial_leave_one_out__right(reward, scored):
    """Right."""
    r = reward.masked_fill(scored == 0, 0)
    s = scored.to(r)
    pairs = s[:, :, None] * s[:, None, :] * (1 - torch.eye(r.shape[1]).to(r))
    return (pairs * (r[:, :, None] - r[:, None, :])).sum(-1) / pairs.sum(-1).clamp(min=1)


def partial_leave_one_out__lone_keeps_reward(reward, scored):
    """The only scored response of a group keeps its raw reward instead of getting 0."""
    out = torch.zeros_like(reward)
    for p in range(len(reward)):
        good = [g for g in range(reward.shape[1]) if scored[p, g]]
        for g in good:
            others = [reward[p, h] for h in good if h != g]
            out[p, g] = reward[p, g] - (sum(others) / len(others) if others else 0)
    return out


def partial_leave_one_out__nanmean_with_self(reward, scored):
    """The baseline is the mean of all the scored responses, including the response itself."""
    r = torch.where(scored.bool(), reward, math.nan)
    return torch.nan_to_num(r - r.nanmean(1, keepdim=True))


def partial_leave_one_out__times_mask_and_full_count(reward, scored):
    """It masks by multiplying, so NaN spreads, and it divides by G - 1 however many were scored."""
    r = reward * scored
    baseline = (r.sum(1, keepdim=True) - r) / (r.size(1) - 1)
    return (r - baseline) * scored * (scored.sum(1, keepdim=True) > 1)


def reinforce_loss__right(logp, ref_logp, reward, baseline, beta):
    """Right."""
    with torch.no_grad():
        cost = baseline.unsqueeze(1) + beta * logp - beta * ref_logp - reward
    return torch.dot(cost.flatten(), logp.flatten()) / logp.numel()


def reinforce_loss__detaches_reference(logp, ref_logp, reward, baseline, beta):
    """It detaches ref_logp instead of logp, so the gradient still flows through the advantage."""
    kl = logp - ref_logp.detach()
    return -torch.mean((reward.detach() - beta * kl - baseline.detach()[:, None]) * logp)


def reinforce_loss__ratio_surrogate(logp, ref_logp, reward, baseline, beta):
    """It uses exp(logp - logp.detach()), which has the right gradient but changes the value."""
    adv = (reward - beta * (logp - ref_logp) - baseline.view(-1, 1)).detach()
    return -(torch.exp(logp - logp.detach()) * adv).mean()


def reinforce_loss__kl_moved_to_loss(logp, ref_logp, reward, baseline, beta):
    """It moves k1 out of the advantage and into the loss, where its average gradient is zero."""
    pg = -((reward - baseline[:, None]) * logp).mean()
    return pg + beta * (logp - ref_logp).mean()
