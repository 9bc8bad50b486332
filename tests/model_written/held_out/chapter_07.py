import torch


def grpo_advantage__right(reward, group):
    """Right."""
    out = []
    for part in reward.double().split(group):
        same = part.max() == part.min()
        out.append(torch.zeros_like(part) if same else (part - part.mean()) / part.std())
    return torch.cat(out).to(reward.dtype)


def grpo_advantage__epsilon_only(reward, group):
    """It relies on an epsilon alone, so float32 rounding gives an all-equal group nonzero
    advantages."""
    mean = reward.view(-1, group).mean(1).repeat_interleave(group)
    std = reward.view(-1, group).std(1).repeat_interleave(group)
    return (reward - mean) / (std + 1e-8)


def grpo_advantage__std_tiled(reward, group):
    """The stds are tiled with repeat instead of repeat_interleave, so groups get each other's."""
    r = reward.reshape(-1, group)
    centred = (r - r.mean(1, keepdim=True)) * (r != r[:, :1]).any(1, keepdim=True)
    return centred.flatten() / (r.std(1).repeat(group) + 1e-6)


def grpo_advantage__numpy_std_big_epsilon(reward, group):
    """The std divides by G as NumPy's does, and the epsilon is 1e-4."""
    r = reward.reshape(-1, group)
    r = r - r[:, :1]
    r = r - r.mean(axis=1, keepdims=True)
    return (r / (r.square().mean(axis=1, keepdims=True).sqrt() + 1e-4)).ravel()


def microbatch_loss__right(per_token, masks, index):
    """Right."""
    return per_token[masks[index].bool()].sum() / sum(int(m.count_nonzero()) for m in masks)


def microbatch_loss__mean_over_accumulation(per_token, masks, index):
    """It divides the micro-batch's own token mean by the number of micro-batches."""
    return torch.masked_select(per_token, masks[index] > 0).mean() / masks.shape[0]


def microbatch_loss__divides_twice(per_token, masks, index):
    """It divides by the batch's token count and then again by the number of micro-batches."""
    loss = torch.einsum("rt,rt->", per_token, masks[index].to(per_token)) / masks.sum()
    return loss / len(masks)


def microbatch_loss__count_includes_padding(per_token, masks, index):
    """The denominator counts every position of the batch, padding included."""
    return per_token.masked_fill(masks[index] == 0, 0).sum() / masks.numel()
