import torch
import torch.nn.functional as F


def capped_k3__right(logp, ref_logp, cap):
    """Right."""
    x = F.hardtanh(ref_logp - logp, -cap - 5.0, 10.0)
    k3 = torch.expm1(x) - x
    return k3.masked_fill(k3 > cap, cap)


def capped_k3__where_after_exp(logp, ref_logp, cap):
    """It caps only after the exponential, so an overflow makes the gradient NaN."""
    x = ref_logp - logp
    k3 = x.exp() - x - 1
    return torch.where(k3 < cap, k3, torch.full_like(k3, cap))


def capped_k3__symmetric_twenty(logp, ref_logp, cap):
    """It clamps the log-ratio at -20 as well as 20, so the linear side stops at 19 under a larger
    cap."""
    kl = torch.clamp(ref_logp - logp, min=-20, max=20)
    kld = (torch.exp(kl) - kl - 1).contiguous()
    return torch.clamp(kld, min=-cap, max=cap)


def capped_k3__flipped_and_fixed_cap(logp, ref_logp, cap):
    """The log-ratio has the wrong sign, and the cap is hard-coded as 10."""
    x = (logp - ref_logp).clamp(max=15)
    return (x.exp() - 1 - x).clamp(max=10.0)


def kl_loss__right(logp, ref_logp):
    """Right."""
    drift = logp - ref_logp
    to_go = drift.detach().flip(-1).cumsum(-1).flip(-1)
    return drift.detach().sum(-1) + torch.einsum("pgt,pgt->pg", to_go, logp - logp.detach())


def kl_loss__tokenwise_straight_through(logp, ref_logp):
    """It takes k2's gradient token by token, which misses a token's effect on later tokens' KL."""
    d = logp - ref_logp
    k2, k3 = 0.5 * d.square(), (-d).exp() + d - 1
    return (k2 - k2.detach() + k3.detach()).sum(-1)


def kl_loss__surrogate_value(logp, ref_logp):
    """It returns the score-function surrogate, whose gradient is right but whose value is not the
    KL."""
    whole = logp.sum(2)
    return (whole - ref_logp.sum(2)).detach() * whole


def kl_loss__k2_without_half(logp, ref_logp):
    """The k2 that supplies the gradient lacks its half, so the gradient is twice too large."""
    ell = torch.sum(logp - ref_logp, dim=-1)
    return ell.detach() + (ell**2 - ell.detach() ** 2)
