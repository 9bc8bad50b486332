import torch


def capped_k3__right(logp, ref_logp, cap):
    """Right."""
    x = ref_logp - logp
    with torch.no_grad():
        over = (x > 10) | (torch.expm1(x) - x > cap)
    safe = x.masked_fill(over, 0)
    return (torch.expm1(safe) - safe).masked_fill(over, cap)


def capped_k3__clamp_after_exp(logp, ref_logp, cap):
    """It caps only the result, so exp overflows and the gradient is NaN."""
    x = ref_logp - logp
    return torch.clamp(x.exp() - x - 1, max=cap)


def capped_k3__symmetric_inner_clamp(logp, ref_logp, cap):
    """It clamps the log-ratio to +-20, so k3's linear side stops at 19."""
    x = torch.clamp(ref_logp - logp, -20, 20)
    return (x.exp() - x - 1).clamp(-cap, cap)


def capped_k3__flipped_and_unguarded(logp, ref_logp, cap):
    """The log-ratio is the wrong way round, and its exp can also overflow."""
    x = logp - ref_logp
    k3 = torch.expm1(x) - x
    return torch.where(k3 < cap, k3, torch.full_like(k3, cap))


def kl_loss__right(logp, ref_logp):
    """Right."""
    drift = torch.einsum("pgt->pg", logp - ref_logp)
    k2 = drift.square() / 2
    return drift.detach() + (k2 - k2.detach())


def kl_loss__per_token_k2_gradient(logp, ref_logp):
    """Its gradient is k2's for each token, which misses the effect on later ones."""
    d = logp - ref_logp
    k2 = 0.5 * d**2
    return (d.detach() + k2 - k2.detach()).sum(-1)


def kl_loss__k3_alone(logp, ref_logp):
    """It is the whole response's k3, whose gradient is that of the forward KL."""
    x = ref_logp.sum(-1) - logp.sum(-1)
    return torch.expm1(x) - x


def kl_loss__ratio_times_detached_k3(logp, ref_logp):
    """It multiplies the ratio by a detached k3, which loses k3's own gradient."""
    total = logp.sum(-1)
    x = (ref_logp.sum(-1) - total).detach()
    return (total - total.detach()).exp() * (x.exp() - 1 - x)
