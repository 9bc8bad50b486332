import functools

import torch
import torch.nn.functional as F


def shaped_reward__right(logp, ref_logp, reward, beta):
    """Right."""
    fines = (logp - ref_logp).unbind(-1)
    return functools.reduce(lambda total, d: torch.add(total, d, alpha=-beta), fines, reward)


def shaped_reward__detached(logp, ref_logp, reward, beta):
    """It detaches the drift, as RLOO does, so no gradient flows."""
    return reward - beta * (logp - ref_logp).detach().sum(-1)


def shaped_reward__reward_on_every_token(logp, ref_logp, reward, beta):
    """It adds the reward at every position before summing."""
    return (reward[..., None] - beta * (logp - ref_logp)).sum(-1)


def shaped_reward__mean_and_sign(logp, ref_logp, reward, beta):
    """It averages the drift over positions, and also adds it instead of subtracting."""
    return reward + beta * torch.mean(logp - ref_logp, dim=2)


def spread_loss__right(shaped):
    """Right."""
    return (shaped[:, :, None] - shaped[:, None, :]).square().mean() / 2


def spread_loss__bessel(shaped):
    """The variance divides by G - 1."""
    return torch.var(shaped, dim=1).mean()


def spread_loss__batch_mean(shaped):
    """It centres on the whole batch's mean instead of each group's."""
    return F.mse_loss(shaped, shaped.mean().expand_as(shaped))


def spread_loss__std_squared_after_mean(shaped):
    """It averages the groups' standard deviations and then squares."""
    return shaped.std(-1, correction=0).mean() ** 2
