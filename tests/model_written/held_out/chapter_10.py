import torch
import torch.nn.functional as F


def shaped_reward__right(logp, ref_logp, reward, beta):
    """Right."""
    total = reward
    for mine, theirs in zip(logp.unbind(-1), ref_logp.unbind(-1), strict=False):
        total = total + beta * (theirs - mine)
    return total


def shaped_reward__reward_on_every_token(logp, ref_logp, reward, beta):
    """The reward is broadcast to every position before the sum, so it is counted many times."""
    return (reward.unsqueeze(-1) - beta * (logp - ref_logp)).sum(-1)


def shaped_reward__beta_on_policy_only(logp, ref_logp, reward, beta):
    """A missing bracket leaves the reference's log-probability unscaled by beta."""
    return reward - beta * torch.einsum("pgt->pg", logp) + torch.einsum("pgt->pg", ref_logp)


def shaped_reward__mean_and_detached(logp, ref_logp, reward, beta):
    """The log-ratio is averaged over positions instead of summed, and it is detached."""
    with torch.no_grad():
        kl = torch.mean(logp - ref_logp, dim=2)
    return reward - beta * kl


def spread_loss__right(shaped):
    """Right."""
    return (shaped[:, :, None] - shaped[:, None, :]).square().mean() / 2


def spread_loss__grand_mean(shaped):
    """It centres on the whole batch's mean instead of each group's."""
    return F.mse_loss(shaped, shaped.mean().expand_as(shaped))


def spread_loss__detached_mean_in_moments(shaped):
    """It takes E[x^2] - E[x]^2 with the mean detached, so the value is right but not the
    gradient."""
    return (shaped.pow(2).mean(1) - shaped.mean(1).detach().pow(2)).mean()


def spread_loss__bessel_and_sum(shaped):
    """The variance divides by G - 1, and the prompts are summed instead of averaged."""
    return sum(torch.var(row) for row in shaped)
