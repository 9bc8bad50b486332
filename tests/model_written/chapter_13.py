import torch
import torch.nn.functional as F


def mean_gradient__right(logits, weight):
    """Right."""
    p = F.softmax(logits, -1)
    scores = torch.eye(p.shape[-1], dtype=p.dtype) - p[:, None, :]
    return torch.einsum("pa,pa,pab->pb", p, weight, scores)


def mean_gradient__plain_mean_baseline(logits, weight):
    """It subtracts the plain mean of the weights instead of their mean under pi."""
    return logits.softmax(-1) * (weight - weight.mean(-1, keepdim=True))


def mean_gradient__chance_not_detached(logits, weight):
    """It differentiates sum(p * weight * log p) without holding p constant."""
    with torch.enable_grad():
        z = logits.detach().requires_grad_()
        logp = z.log_softmax(-1)
        return torch.autograd.grad((logp.exp() * weight * logp).sum(), z)[0]


def mean_gradient__unweighted_and_raw_exp(logits, weight):
    """It sums the moves without their chances, and its raw exp can overflow."""
    p = logits.exp() / logits.exp().sum(-1, keepdim=True)
    return weight - p * weight.sum(-1, keepdim=True)


def fitted_beta__right(logp, ref_logp, reward):
    """Right."""
    w, d = ref_logp.exp(), logp - ref_logp
    dr, dd = reward[:, :, None] - reward[:, None], d[:, :, None] - d[:, None]
    form = "pi,pj,pij,pij->p"
    return torch.einsum(form, w, w, dr, dr) / torch.einsum(form, w, w, dr, dd)


def fitted_beta__plain_means(logp, ref_logp, reward):
    """The sums are weighted, but both variables are centred on unweighted means."""
    w, d = ref_logp.exp(), logp - ref_logp
    x, y = reward - reward.mean(-1, True), d - d.mean(-1, True)
    return (w * x * x).sum(-1) / (w * x * y).sum(-1)


def fitted_beta__reward_on_drift(logp, ref_logp, reward):
    """It regresses the reward on the drift instead of inverting the other slope."""
    out = []
    for d, r, w in zip(logp - ref_logp, reward, ref_logp.exp(), strict=False):
        c = torch.cov(torch.stack([d, r]), aweights=w, correction=0)
        out.append(c[0, 1] / c[0, 0])
    return torch.stack(out)


def fitted_beta__policy_weights_and_slope(logp, ref_logp, reward):
    """It weights by the policy, and also returns the slope, not its inverse."""
    w = logp.exp()
    x = reward - (w * reward).sum(-1, keepdim=True)
    return (w * x * (logp - ref_logp)).sum(-1) / (w * x * x).sum(-1)


def _leave_one_out(shaped):
    return (shaped[:, :, None] - shaped[:, None, :]).sum(-1) / (shaped.shape[1] - 1)


def trainer_loss__right(logp, old_logp, ref_logp, mask, reward, beta):
    """Right."""
    pad = mask == 0
    drift = (old_logp - ref_logp).detach().masked_fill(pad, 0).sum(-1)
    a = _leave_one_out(reward - beta * drift)[..., None]
    ratio = (logp - old_logp).masked_fill(pad, 0).exp()
    limited = torch.where(a > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    return -(a * limited).masked_fill(pad, 0).sum() / reward.numel()


def trainer_loss__drift_unmasked(logp, old_logp, ref_logp, mask, reward, beta):
    """The drift in the shaped reward includes the padding, though the loss is masked."""
    a = _leave_one_out(reward - beta * (old_logp - ref_logp).detach().sum(-1))[..., None]
    ratio = ((logp - old_logp) * mask).exp()
    return (torch.max(-a * ratio, -a * ratio.clamp(0.8, 1.2)) * mask).sum() / reward.numel()


def trainer_loss__length_normalised(logp, old_logp, ref_logp, mask, reward, beta):
    """It divides each response's loss by its own length."""
    a = _leave_one_out(reward - beta * ((old_logp - ref_logp).detach() * mask).sum(-1))[..., None]
    ratio = ((logp - old_logp) * mask).exp()
    gain = torch.minimum(a * ratio, a * ratio.clamp(0.8, 1.2)) * mask
    return -(gain.sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def trainer_loss__only_mask_mended(logp, old_logp, ref_logp, mask, reward, beta):
    """It keeps k3 in the loss, and also takes the minimum before the advantage."""
    a = (reward - reward.mean(-1, keepdim=True))[..., None]
    ratio, x = ((logp - old_logp) * mask).exp(), (ref_logp - logp) * mask
    return ((beta * (x.expm1() - x) - a * torch.minimum(ratio, ratio.clamp(0.8, 1.2))) * mask).sum()
