import math

import torch
import torch.nn.functional as F


def _masked_mean(x, mask):
    return (x * mask).sum() / mask.sum()


def per_token_rewards__right(reward, drift, mask, beta):
    """Right."""
    is_last = F.relu(mask - F.pad(mask[..., 1:], (0, 1))).to(reward)
    return torch.einsum("pg,pgt->pgt", reward, is_last) - beta * drift.masked_fill(mask == 0, 0)


def per_token_rewards__length_as_index(reward, drift, mask, beta):
    """It puts the reward at index length - 1, as if the response began at position 0."""
    last = mask.sum(-1, keepdim=True).long() - 1
    return (-beta * drift * mask).scatter_add(-1, last, reward[..., None])


def per_token_rewards__overwrites_last(reward, drift, mask, beta):
    """The reward replaces the last token's KL penalty instead of being added to it."""
    out = -beta * drift * mask
    for p in range(mask.shape[0]):
        for g in range(mask.shape[1]):
            out[p, g, mask[p, g].nonzero()[-1, 0]] = reward[p, g]
    return out


def per_token_rewards__one_past_and_unmasked(reward, drift, mask, beta):
    """The reward lands one past the last token where there is room, and the drift is not masked."""
    t = mask.size(-1)
    end = (t - mask.flip(-1).argmax(-1)).clamp(max=t - 1)
    return -beta * drift + F.one_hot(end, t) * reward.unsqueeze(-1)


def discounted_gae__right(rewards, values, mask, gamma, lam):
    """Right."""
    v = values * mask
    delta = (rewards + gamma * F.pad(v[..., 1:], (0, 1)) - v) * mask
    n = delta.shape[-1]
    decay = [[(gamma * lam) ** (k - t) if k >= t else 0.0 for k in range(n)] for t in range(n)]
    return torch.einsum("tk,pgk->pgt", torch.tensor(decay, dtype=delta.dtype), delta)


def discounted_gae__current_mask_bootstrap(rewards, values, mask, gamma, lam):
    """It gates the next value by this token's mask, so the last token bootstraps from the
    padding."""
    last, out, n = 0, [], rewards.shape[-1]
    for t in reversed(range(n)):
        nextvalues = values[..., t + 1] if t < n - 1 else 0.0
        delta = rewards[..., t] + gamma * nextvalues * mask[..., t] - values[..., t]
        last = (delta + gamma * lam * last) * mask[..., t]
        out.append(last)
    return torch.stack(out[::-1], -1)


def discounted_gae__trace_without_gamma(rewards, values, mask, gamma, lam):
    """The trace decays by lambda alone instead of gamma times lambda."""
    out = torch.zeros_like(rewards)
    for p in range(mask.shape[0]):
        for g in range(mask.shape[1]):
            running, after = 0.0, 0.0
            for t in range(int(mask[p, g].sum()) - 1, -1, -1):
                running = rewards[p, g, t] + gamma * after - values[p, g, t] + lam * running
                out[p, g, t], after = running, values[p, g, t]
    return out


def discounted_gae__roll_wraps(rewards, values, mask, gamma, lam):
    """It gets the next value with roll, so a full-length response bootstraps from its first
    value."""
    v = values * mask
    adv = (rewards + gamma * v.roll(-1, -1) - v) * mask
    for t in range(adv.size(-1) - 2, -1, -1):
        adv[..., t] += gamma * lam * adv[..., t + 1]
    return adv


def masked_whiten__right(advantage, mask):
    """Right."""
    real = advantage.masked_select(mask.bool())
    std, mean = torch.std_mean(real, correction=0)
    return torch.zeros_like(advantage).masked_scatter(mask.bool(), (real - mean) / (std + 1e-6))


def masked_whiten__variance_counts_padding(advantage, mask):
    """The variance's sum also includes the padding, each entry of which adds the squared mean."""
    n = mask.sum()
    mean = (advantage * mask).sum() / n
    var = (advantage * mask - mean).pow(2).sum() / n
    return (advantage - mean) / (var.sqrt() + 1e-6) * mask


def masked_whiten__epsilon_inside_root(advantage, mask):
    """The 1e-6 is added to the variance instead of the std, which shrinks small advantages."""
    mean = _masked_mean(advantage, mask)
    var = _masked_mean((advantage - mean) ** 2, mask)
    return (advantage - mean) * torch.rsqrt(var + 1e-6) * mask


def masked_whiten__bessel_and_mean_back(advantage, mask):
    """The std divides by n - 1, and the mean is added back as with TRL's shift_mean=False."""
    real = advantage[mask == 1]
    white = (advantage - real.mean()) / (real.std() + 1e-6) + real.mean()
    return white.masked_fill(mask == 0, 0)


def ppo_loss__right(logp, old_logp, advantage, low, high):
    """Right."""
    ratio = torch.exp(logp - old_logp)
    used = torch.where(advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(min=1 - low))
    return used.mul(advantage).neg()


def ppo_loss__min_of_losses(logp, old_logp, advantage, low, high):
    """It negates first and still takes the minimum, so it picks the optimistic branch."""
    ratio = (logp - old_logp).exp()
    return torch.min(-advantage * ratio, -advantage * torch.clip(ratio, 1 - low, 1 + high))


def ppo_loss__dual_clip_left_in(logp, old_logp, advantage, low, high):
    """A dual clip at 3 is left in, which flattens negative advantages with large ratios."""
    ratio = torch.exp(logp - old_logp)
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
    return torch.where(advantage < 0, torch.min(-advantage * 3.0, loss), loss)


def ppo_loss__log_clip_and_swapped(logp, old_logp, advantage, low, high):
    """It clips the log-ratio instead of the ratio, and swaps low with high."""
    d = logp - old_logp
    both = torch.stack([d.exp(), F.hardtanh(d, -high, low).exp()]) * advantage
    return -both.min(0).values


def critic_loss__right(values, advantage, mask):
    """Right."""
    real = mask > 0
    return F.mse_loss(values[real], torch.add(values.detach(), advantage)[real]) / 2


def critic_loss__advantage_as_target(values, advantage, mask):
    """It fits the critic to the advantage instead of advantage plus value."""
    return 0.5 * _masked_mean(F.mse_loss(values, advantage, reduction="none"), mask)


def critic_loss__detaches_prediction(values, advantage, mask):
    """It detaches the prediction instead of the return, so the gradient has the wrong sign."""
    error = values.detach() - (advantage + values)
    return torch.einsum("pgt,pgt->", error**2, mask.to(error)) / (2 * mask.sum())


def critic_loss__per_response_no_half(values, advantage, mask):
    """It averages within each response before averaging across them, and drops the half."""
    error = (values - (values + advantage).detach()).square() * mask
    return (error.sum(-1) / mask.sum(-1)).mean()


def next_beta__right(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """Right."""
    n = len(old_logp)
    kl = math.fsum(a - b for a, b in zip(old_logp.tolist(), ref_logp.tolist(), strict=False)) / n
    error = sorted([-0.2, (kl - target_kl) / target_kl, 0.2])[1]
    return beta + beta * error * n / horizon


def next_beta__approx_kl(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """It controls PPO's approximate KL between old and new policies instead of the KL to the
    reference."""
    approx_kl = (old_logp - logp).mean()
    return beta * (1 + torch.clip(approx_kl / target_kl - 1, -0.2, 0.2) * len(logp) / horizon)


def next_beta__no_lower_clip(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """The error is clipped above but not below."""
    error = min((old_logp - ref_logp).mean().item() / target_kl - 1, 0.2)
    return beta * (1 + error * logp.numel() / horizon)


def next_beta__new_policy_and_one_step(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """It measures the updated policy instead of the sampler, and takes n as 1."""
    kl = float(torch.mean(logp - ref_logp))
    return beta * (1 + max(-0.2, min(0.2, kl / target_kl - 1)) / horizon)
