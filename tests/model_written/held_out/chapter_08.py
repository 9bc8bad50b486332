import torch
import torch.nn.functional as F


def dpo_loss__right(logp, ref_logp, mask, beta):
    """Right."""
    implied = beta * torch.einsum("pst,pst->ps", logp - ref_logp, mask.to(logp))
    return F.cross_entropy(implied, torch.zeros(len(implied), dtype=torch.long), reduction="none")


def dpo_loss__average_log_prob(logp, ref_logp, mask, beta):
    """It averages each side's log-ratio over its tokens instead of summing."""
    chosen, rejected = (((logp - ref_logp) * mask).sum(-1) / mask.sum(-1)).unbind(1)
    return F.softplus(beta * (rejected - chosen))


def dpo_loss__reference_unmasked(logp, ref_logp, mask, beta):
    """The policy's log-probabilities are masked but the reference's are not."""
    pi, ref = (logp * mask).sum(-1), ref_logp.sum(-1)
    return -F.logsigmoid(beta * ((pi[:, 0] - pi[:, 1]) - (ref[:, 0] - ref[:, 1])))


def dpo_loss__chosen_mask_and_epsilon(logp, ref_logp, mask, beta):
    """It uses the chosen side's mask for both sides, and log(sigmoid + 1e-8) saturates."""
    out = []
    for lp, ref, m in zip(logp, ref_logp, mask, strict=False):
        side = ((lp - ref) * m[0]).sum(-1)
        out.append(-torch.log(torch.sigmoid(beta * (side[0] - side[1])) + 1e-8))
    return torch.stack(out)


def smoothed_dpo_loss__right(margin, flip):
    """Right."""
    return flip * margin - F.logsigmoid(margin)


def smoothed_dpo_loss__log1p_of_win(margin, flip):
    """The losing term is log(1 - exp(log_win)), which is infinite for large margins."""
    log_win = F.logsigmoid(margin)
    return -(1 - flip) * log_win - flip * torch.log1p(-log_win.exp())


def smoothed_dpo_loss__robust_dpo(margin, flip):
    """It is the robust DPO loss, which subtracts the flipped term and rescales by 1 - 2 flip."""
    return (F.softplus(-margin) * (1 - flip) - F.softplus(margin) * flip) / (1 - 2 * flip)


def smoothed_dpo_loss__torch_label_smoothing(margin, flip):
    """It uses cross_entropy's label_smoothing, which gives the other side only flip / 2."""
    logits = torch.stack([margin, torch.zeros_like(margin)], 1)
    target = torch.zeros(len(margin), dtype=torch.long)
    return F.cross_entropy(logits, target, label_smoothing=flip, reduction="none")
