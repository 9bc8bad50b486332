import math

import torch
import torch.nn.functional as F


def nats_spent__right(rewards, beta):
    """Right."""
    entropy = torch.special.entr(F.softmax(rewards.double() / beta, -1)).sum(-1)
    return (math.log(rewards.shape[-1]) - entropy).to(rewards.dtype)


def nats_spent__zero_log_zero(rewards, beta):
    """It takes w * log(w n), which is NaN once a weight underflows to 0."""
    w = torch.softmax(rewards / beta, -1)
    return (w * torch.log(w * rewards.shape[-1])).sum(-1)


def nats_spent__plain_mean_reward(rewards, beta):
    """It takes the mean reward under the reference instead of under pi*."""
    x = rewards / beta
    return x.mean(-1) - (x.logsumexp(-1) - math.log(x.shape[-1]))


def nats_spent__no_log_n(rewards, beta):
    """It leaves out log n, and so returns minus the entropy."""
    return -torch.distributions.Categorical(logits=rewards / beta).entropy()


def my_advantages__right(gathered, group, rank):
    """Right."""
    flat, width, out = gathered.flatten(), gathered.shape[1], []
    for i in range(rank * width, (rank + 1) * width):
        start = i - i % group
        out.append(flat[i] - torch.cat([flat[start:i], flat[i + 1 : start + group]]).mean())
    return torch.stack(out)


def my_advantages__row_length_divisor(gathered, group, rank):
    """The groups' sums are right, but the divisor is still the row's length - 1."""
    r = gathered.reshape(-1, group)
    return (r - (r.sum(1, keepdim=True) - r) / (gathered.shape[1] - 1)).view_as(gathered)[rank]


def my_advantages__strided_slice(gathered, group, rank):
    """It takes every world-size-th advantage instead of this process's block."""
    r = gathered.reshape(-1, group)
    return ((r - r.mean(1, keepdim=True)) * group / (group - 1)).flatten()[rank :: len(gathered)]


def my_advantages__own_mean_and_tiled(gathered, group, rank):
    """The baseline includes its own reward, and is also tiled, not interleaved."""
    flat = gathered.flatten()
    return (flat - flat.view(-1, group).mean(1).repeat(group)).chunk(len(gathered))[rank]
