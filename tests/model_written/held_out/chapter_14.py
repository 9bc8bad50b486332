import math

import torch
import torch.nn.functional as F


def nats_spent__right(rewards, beta):
    """Right."""
    w = F.softmax(rewards / beta, dim=1)
    return torch.special.xlogy(w, w * rewards.shape[1]).sum(1)


def nats_spent__zero_times_log_zero(rewards, beta):
    """It takes the log of softmax weights, which gives NaN once a weight underflows to 0."""
    w = torch.softmax(rewards / beta, -1)
    return torch.einsum("pn,pn->p", w, torch.log(w) + math.log(w.size(1)))


def nats_spent__reference_mean_reward(rewards, beta):
    """The expected reward is taken under the reference instead of the tilted weights."""
    x = rewards / beta
    return x.mean(1) - (x.logsumexp(1) - math.log(x.shape[1]))


def nats_spent__entropy_in_bits(rewards, beta):
    """It leaves out the log n, and it measures in bits instead of nats."""
    return -torch.distributions.Categorical(logits=rewards / beta).entropy() / math.log(2)


def my_advantages__right(gathered, group, rank):
    """Right."""
    flat, width = gathered.flatten(), gathered.shape[1]
    out = []
    for i in range(rank * width, (rank + 1) * width):
        start = i - i % group
        out.append(flat[i] - flat[[j for j in range(start, start + group) if j != i]].mean())
    return torch.stack(out)


def my_advantages__strided_groups(gathered, group, rank):
    """It reshapes to (group, -1), as the old RLOO trainer did, which mixes the prompts."""
    r = gathered.reshape(group, -1)
    return (r - (r.sum(0) - r) / (group - 1)).reshape(gathered.shape)[rank]


def my_advantages__divides_by_row(gathered, group, rank):
    """The sum is over the right group, but it is still divided by the row's length less 1."""
    totals = gathered.reshape(-1, group).sum(1).repeat_interleave(group).view(gathered.shape)
    return gathered[rank] - (totals[rank] - gathered[rank]) / (gathered.shape[1] - 1)


def my_advantages__own_mean_and_rank_zero(gathered, group, rank):
    """The baseline includes the response itself, and every process takes the first slice."""
    r = gathered.reshape(-1, group)
    return (r - r.mean(1, keepdim=True)).flatten()[: gathered.size(1)]
