import itertools
import math

import torch
import torch.nn.functional as F


def per_token_rewards__right(reward, drift, mask, beta):
    """Right."""
    last = F.relu(mask - F.pad(mask[..., 1:], (0, 1)))
    return last * reward.unsqueeze(-1) - beta * drift.masked_fill(mask == 0, 0)


def per_token_rewards__length_as_index(reward, drift, mask, beta):
    """It puts the reward at index length - 1, as if nothing came before the response."""
    index = (mask.sum(-1, keepdim=True).long() - 1).clamp(min=0)
    return (-beta * drift * mask).scatter_add(-1, index, reward[..., None])


def per_token_rewards__overwrites_last_fine(reward, drift, mask, beta):
    """The reward replaces the last token's fine instead of adding to it."""
    out = -beta * drift * mask
    for p, g in itertools.product(*map(range, reward.shape)):
        for t in mask[p, g].nonzero()[-1:, 0]:
            out[p, g, t] = reward[p, g]
    return out


def per_token_rewards__last_column_and_unmasked(reward, drift, mask, beta):
    """The reward goes in the row's last column, and the drift is unmasked."""
    return F.pad(reward[..., None], (drift.shape[-1] - 1, 0)) - beta * drift


def discounted_gae__right(rewards, values, mask, gamma, lam):
    """Right."""
    v = values * mask
    delta = (rewards + gamma * F.pad(v[..., 1:], (0, 1)) - v) * mask
    n = mask.shape[-1]
    w = [[(gamma * lam) ** (s - t) if s >= t else 0.0 for s in range(n)] for t in range(n)]
    return torch.einsum("ts,pgs->pgt", delta.new_tensor(w), delta)


def discounted_gae__mask_of_this_token(rewards, values, mask, gamma, lam):
    """It masks with mask[t], not mask[t + 1], so the last token bootstraps padding."""
    out, run, after = torch.zeros_like(rewards), 0.0, 0.0
    for t in reversed(range(mask.shape[-1])):
        m = mask[..., t]
        run = (rewards[..., t] + gamma * after * m - values[..., t] + gamma * lam * run) * m
        out[..., t], after = run, values[..., t]
    return out


def discounted_gae__trace_without_gamma(rewards, values, mask, gamma, lam):
    """The trace decays by lam alone instead of gamma * lam."""
    v = values * mask
    delta = rewards + gamma * F.pad(v[..., 1:], (0, 1)) - v
    out = [torch.zeros_like(delta[..., 0])]
    for d in delta.flip(-1).unbind(-1):
        out.append(d + lam * out[-1])
    return torch.stack(out[:0:-1], -1) * mask


def discounted_gae__roll_and_returns(rewards, values, mask, gamma, lam):
    """Roll wraps V(s_0) onto full rows' ends, and it gives returns, not advantages."""
    v = values * mask
    out = (rewards + gamma * v.roll(-1, -1) - v) * mask
    for t in range(mask.shape[-1] - 2, -1, -1):
        out[..., t] += gamma * lam * out[..., t + 1]
    return out + v


def masked_whiten__right(advantage, mask):
    """Right."""
    real = mask.bool()
    picked = advantage.masked_select(real)
    std, mean = torch.std_mean(picked, correction=0)
    return torch.zeros_like(advantage).masked_scatter(real, (picked - mean) / (std + 1e-6))


def masked_whiten__variance_counts_padding(advantage, mask):
    """The variance's sum includes the padding, though the mean is right."""
    mean = (advantage * mask).sum() / mask.sum()
    var = ((advantage * mask - mean) ** 2).sum() / mask.sum()
    return (advantage - mean) / (var.sqrt() + 1e-6) * mask


def masked_whiten__bessel_and_rsqrt(advantage, mask):
    """The variance divides by n - 1, and epsilon is also 1e-8 inside the root."""
    real = advantage[mask.bool()]
    return ((advantage - real.mean()) * torch.rsqrt(real.var() + 1e-8)).masked_fill(mask == 0, 0)


def masked_whiten__per_prompt(advantage, mask):
    """It takes one mean and std for each prompt instead of for the batch."""
    rows = []
    for a, m in zip(advantage, mask, strict=False):
        real = a[m > 0]
        rows.append(m * (a - real.mean()) / (real.std(unbiased=False) + 1e-6))
    return torch.stack(rows)


def ppo_loss__right(logp, old_logp, advantage, low, high):
    """Right."""
    d = logp - old_logp
    floor = math.log1p(-low) if low < 1 else -math.inf
    d = torch.where(advantage >= 0, d.clamp(max=math.log1p(high)), d.clamp(min=floor))
    return -advantage * d.exp()


def ppo_loss__min_of_losses(logp, old_logp, advantage, low, high):
    """It takes the minimum of the two negated terms instead of the maximum."""
    ratio = torch.exp(logp - old_logp)
    return torch.min(-advantage * ratio, -advantage * ratio.clip(1 - low, 1 + high))


def ppo_loss__dual_clip_left_on(logp, old_logp, advantage, low, high):
    """It caps the ratio at 3 for negative advantages, as verl's dual clip does."""
    ratio = torch.exp(logp - old_logp)
    loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
    return torch.where(advantage < 0, torch.min(loss, -3 * advantage), loss)


def ppo_loss__clamp_only_and_swapped(logp, old_logp, advantage, low, high):
    """It uses the clamped ratio alone, and also swaps low and high."""
    return -advantage * F.hardtanh((logp - old_logp).exp(), 1 - high, 1 + low)


def critic_loss__right(values, advantage, mask):
    """Right."""
    real = mask.bool()
    return 0.5 * F.mse_loss(values[real], values.detach()[real] + advantage[real])


def critic_loss__detaches_the_prediction(values, advantage, mask):
    """It detaches the prediction instead of the return, reversing the gradient."""
    error = values.detach() - (advantage + values)
    return (error.square() * mask).sum() / (2 * mask.sum())


def critic_loss__mean_of_response_means(values, advantage, mask):
    """It averages within each response first, so short ones weigh more."""
    error = F.mse_loss(values, (values + advantage).detach(), reduction="none")
    return 0.5 * ((error * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def critic_loss__no_half_and_all_slots(values, advantage, mask):
    """It drops the half, and also divides by all slots, padding included."""
    return F.mse_loss(values * mask, (values + advantage).detach() * mask)


def next_beta__right(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """Right."""
    drifts = [a - b for a, b in zip(old_logp.tolist(), ref_logp.tolist(), strict=False)]
    error = sorted([-0.2, math.fsum(drifts) / len(drifts) / target_kl - 1, 0.2])[1]
    return beta + beta * error * len(drifts) / horizon


def next_beta__approx_kl(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """It measures the KL from the old policy to the new, not to the reference."""
    error = ((old_logp - logp).mean() / target_kl - 1).clamp(-0.2, 0.2)
    return float(beta * (1 + error * len(logp) / horizon))


def next_beta__clips_only_above(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """The error is clipped at 0.2 but not at -0.2."""
    error = min((old_logp - ref_logp).mean().item() / target_kl - 1, 0.2)
    return beta * (1 + error * logp.numel() / horizon)


def next_beta__new_policy_and_no_n(beta, logp, old_logp, ref_logp, target_kl, horizon):
    """It uses the updated policy's logp, and also leaves out n."""
    error = torch.clip(torch.mean(logp - ref_logp) / target_kl - 1, -0.2, 0.2)
    return beta * (1 + error.item() / horizon)
