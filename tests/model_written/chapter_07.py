import statistics

import torch


def grpo_advantage__right(reward, group):
    """Right."""
    out = []
    for part in reward.split(group):
        xs = [float(x) for x in part.tolist()]
        mean, std = statistics.mean(xs), statistics.stdev(xs)
        out += [(x - mean) / std if std else 0.0 for x in xs]
    return reward.new_tensor(out)


def grpo_advantage__epsilon_only(reward, group):
    """It trusts epsilon alone, so float32 rounding gives equal groups a non-zero value."""
    r = reward.view(-1, group)
    return ((r - r.mean(1, keepdim=True)) / (r.std(1, keepdim=True) + 1e-6)).view(-1)


def grpo_advantage__std_tiled(reward, group):
    """The std is spread with repeat instead of repeat_interleave, though the mean is right."""
    r = reward.reshape(-1, group)
    r = r - r[:, :1]
    centred = r.flatten() - r.mean(1).repeat_interleave(group)
    return centred / (r.std(1).repeat(group) + 1e-8)


def grpo_advantage__population_std_and_big_eps(reward, group):
    """The std divides by G, and its epsilon is also 1e-4."""
    r = reward.unflatten(0, (-1, group))
    r = r - r.amin(1, keepdim=True)
    std, mean = torch.std_mean(r, 1, correction=0, keepdim=True)
    return ((r - mean) / (std + 1e-4)).flatten()


def microbatch_loss__right(per_token, masks, index):
    """Right."""
    return per_token.masked_select(masks[index] != 0).sum() / int(masks.count_nonzero())


def microbatch_loss__mean_of_means(per_token, masks, index):
    """It divides this micro-batch's own token mean by the number of micro-batches."""
    return (per_token * masks[index]).sum() / masks[index].sum().clamp(min=1) / len(masks)


def microbatch_loss__divided_twice(per_token, masks, index):
    """It divides by the total tokens and then again by the number of micro-batches."""
    return torch.einsum("rt,rt->", per_token, masks[index]) / masks.sum() / masks.size(0)


def microbatch_loss__unmasked_and_numel(per_token, masks, index):
    """It sums the padding's losses too, and also divides by all slots."""
    return per_token.sum() / masks.numel()
