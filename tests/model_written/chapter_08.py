import torch
import torch.nn.functional as F


def dpo_loss__right(logp, ref_logp, mask, beta):
    """Right."""
    implied = beta * torch.einsum("pst,pst->ps", logp - ref_logp, mask.to(logp.dtype))
    return F.cross_entropy(implied, torch.zeros(len(implied), dtype=torch.long), reduction="none")


def dpo_loss__length_normalised(logp, ref_logp, mask, beta):
    """It averages each side's log-ratio over its tokens instead of summing."""
    d = ((logp - ref_logp) * mask).sum(-1) / mask.sum(-1).clamp(min=1)
    return F.softplus(beta * (d[:, 1] - d[:, 0]))


def dpo_loss__chosen_mask_for_both(logp, ref_logp, mask, beta):
    """The rejected side is masked with the chosen side's mask."""
    win, lose = (logp - ref_logp).unbind(1)
    return -F.logsigmoid(beta * ((win * mask[:, 0]).sum(-1) - (lose * mask[:, 0]).sum(-1)))


def dpo_loss__ref_unmasked_and_eps(logp, ref_logp, mask, beta):
    """The reference is unmasked, and it also takes log(sigmoid + 1e-8)."""
    d = logp.masked_fill(mask == 0, 0).sum(-1) - ref_logp.sum(-1)
    return -torch.log(torch.sigmoid(beta * (d[:, 0] - d[:, 1])) + 1e-8)


def smoothed_dpo_loss__right(margin, flip):
    """Right."""
    label = torch.full_like(margin, 1 - flip)
    return F.binary_cross_entropy_with_logits(margin, label, reduction="none")


def smoothed_dpo_loss__log1p_of_sigmoid(margin, flip):
    """The flipped term is log(1 - sigmoid), which is infinite for large margins."""
    return -(1 - flip) * F.logsigmoid(margin) - flip * torch.log1p(-margin.sigmoid())


def smoothed_dpo_loss__robust_dpo(margin, flip):
    """It is robust DPO's loss, which subtracts the flipped term and divides by 1 - 2 flip."""
    return ((1 - flip) * F.softplus(-margin) - flip * F.softplus(margin)) / max(1 - 2 * flip, 1e-8)


def smoothed_dpo_loss__torch_label_smoothing(margin, flip):
    """It uses torch's label_smoothing, which flips with a chance of flip / 2."""
    logits = torch.stack([margin, torch.zeros_like(margin)], 1)
    label = torch.zeros(len(margin), dtype=torch.long)
    return F.cross_entropy(logits, label, reduction="none", label_smoothing=flip)
