import torch
import torch.nn.functional as F


def ranking_loss__right(scores):
    """Right."""
    better, worse = torch.combinations(torch.arange(scores.shape[1]), 2).T
    lead = scores[:, better] - scores[:, worse]
    loss = F.binary_cross_entropy_with_logits(lead, torch.ones_like(lead), reduction="none")
    return loss.mean(1)


def ranking_loss__diagonal_included(scores):
    """The triangle includes the diagonal, so each response is also compared with itself."""
    k = scores.size(1)
    keep = torch.ones(k, k).triu().to(scores)
    loss = F.softplus(scores[:, None, :] - scores[:, :, None])
    return torch.einsum("rij,ij->r", loss, keep) / keep.sum()


def ranking_loss__divides_by_ordered_pairs(scores):
    """It divides by K(K - 1) instead of K(K - 1) / 2."""
    k, total = scores.shape[1], 0
    for i in range(k):
        for j in range(i + 1, k):
            total = total - F.logsigmoid(scores[:, i] - scores[:, j])
    return total / (k * (k - 1))


def ranking_loss__neighbours_and_log_sigmoid(scores):
    """It compares only neighbours, and log(sigmoid) is infinite when the model is badly wrong."""
    return -torch.log(torch.sigmoid(-scores.diff(dim=1))).mean(1)


def margin_loss__right(chosen, rejected, margin):
    """Right."""
    gaps = [r[0] + m - c[0] for c, r, m in zip(chosen, rejected, margin, strict=False)]
    return sum(torch.logaddexp(g, torch.zeros_like(g)) for g in gaps) / len(gaps)


def margin_loss__squeezes_only_chosen(chosen, rejected, margin):
    """Only chosen is squeezed, so rejected still broadcasts to a square of pairs."""
    return F.softplus(rejected + margin - chosen.squeeze(-1)).mean()


def margin_loss__margin_outside(chosen, rejected, margin):
    """The margin is subtracted outside the log-sigmoid instead of inside it."""
    return -(F.logsigmoid(chosen - rejected).view(-1) - margin).mean()


def margin_loss__plus_margin_and_sum(chosen, rejected, margin):
    """It adds the margin instead of subtracting it, and sums over pairs instead of averaging."""
    return -F.logsigmoid(chosen - rejected + margin.unsqueeze(1)).sum()
