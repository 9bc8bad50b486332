import torch
import torch.nn.functional as F


def mean_gradient__right(logits, weight):
    """Right."""
    p = logits.softmax(-1)
    scores = torch.eye(p.shape[1]).to(p) - p[:, None, :]
    return torch.einsum("pa,pa,pab->pb", p, weight, scores)


def mean_gradient__diagonal_jacobian(logits, weight):
    """It keeps only the diagonal of the softmax's Jacobian."""
    p = F.softmax(logits, 1)
    return weight * p * (1 - p)


def mean_gradient__plain_mean_baseline(logits, weight):
    """It subtracts the weights' plain mean instead of their mean under the policy."""
    return torch.stack(
        [z.softmax(0) * (w - w.mean()) for z, w in zip(logits, weight, strict=False)]
    )


def mean_gradient__unweighted_and_descent(logits, weight):
    """It does not weight tokens by their chances, and it returns the loss's gradient, not the
    move."""
    with torch.enable_grad():
        z = logits.detach().requires_grad_()
        loss = -(weight * z.log_softmax(-1)).sum()
        return torch.autograd.grad(loss, z)[0]


def fitted_beta__right(logp, ref_logp, reward):
    """Right."""
    w = ref_logp.exp()
    dr = reward[:, :, None] - reward[:, None, :]
    ell = logp - ref_logp
    dl = ell[:, :, None] - ell[:, None, :]
    return torch.einsum("pi,pj,pij->p", w, w, dr * dr) / torch.einsum("pi,pj,pij->p", w, w, dr * dl)


def fitted_beta__weights_squared(logp, ref_logp, reward):
    """It scales the rows of the regression by the weights instead of their square roots."""
    w = ref_logp.exp()[..., None]
    design = torch.stack([reward, torch.ones_like(reward)], -1)
    fit = torch.linalg.lstsq(design * w, (logp - ref_logp)[..., None] * w).solution
    return 1 / fit[:, 0, 0]


def fitted_beta__reversed_regression(logp, ref_logp, reward):
    """It regresses the reward on the log-ratio, which agrees only when the fit is perfect."""
    out = []
    for lp, ref, r in zip(logp, ref_logp, reward, strict=False):
        cov = torch.cov(torch.stack([lp - ref, r]), correction=0, aweights=ref.exp())
        out.append(cov[0, 1] / cov[0, 0])
    return torch.stack(out)


def fitted_beta__policy_weights_and_slope(logp, ref_logp, reward):
    """It weights by the policy instead of the reference, and returns the slope, not its inverse."""
    w = logp.exp()
    r = reward - (w * reward).sum(-1, keepdim=True)
    return (w * r * (logp - ref_logp)).sum(-1) / (w * r * r).sum(-1)


def trainer_loss__right(logp, old_logp, ref_logp, mask, reward, beta):
    """Right."""
    pad = mask == 0
    shaped = (reward - beta * (old_logp - ref_logp).masked_fill(pad, 0).sum(-1)).detach()
    adv = (shaped[:, :, None] - shaped[:, None, :]).sum(-1, keepdim=True) / (reward.shape[1] - 1)
    ratio = (logp - old_logp).masked_fill(pad, 0).exp()
    used = torch.where(adv >= 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    return -(used * adv).masked_fill(pad, 0).sum() / reward.numel()


def trainer_loss__k3_left_in_loss(logp, old_logp, ref_logp, mask, reward, beta):
    """The mask and the clip are mended, but k3 is still a loss, so it does not aim at the
    target."""
    adv = (reward - reward.mean(-1, keepdim=True)).unsqueeze(-1)
    ratio = ((logp - old_logp) * mask).exp()
    x = (ref_logp - logp) * mask
    per_token = torch.max(-adv * ratio, -adv * ratio.clamp(0.8, 1.2)) + beta * (x.exp() - x - 1)
    return (per_token * mask).sum(-1).mean()


def trainer_loss__negative_side_unmended(logp, old_logp, ref_logp, mask, reward, beta):
    """It still takes the minimum before multiplying, so negative advantages are clipped wrongly."""
    shaped = (reward - beta * ((old_logp - ref_logp) * mask).sum(-1)).detach()
    adv = shaped - (shaped.sum(1, keepdim=True) - shaped) / (shaped.size(1) - 1)
    ratio = torch.exp((logp - old_logp) * mask)
    return -(torch.min(ratio, ratio.clip(0.8, 1.2)) * adv[..., None] * mask).sum(-1).mean()


def trainer_loss__length_mean_and_padded_kl(logp, old_logp, ref_logp, mask, reward, beta):
    """It divides each response's loss by its length, and the KL in the reward includes the
    padding."""
    shaped = (reward - beta * (old_logp - ref_logp).sum(-1)).detach()
    adv = (shaped - shaped.mean(1, keepdim=True))[..., None]
    ratio = torch.exp((logp - old_logp) * mask)
    loss = -torch.min(ratio * adv, torch.clamp(ratio, 0.8, 1.2) * adv)
    return ((loss * mask).sum(-1) / mask.sum(-1)).mean()
