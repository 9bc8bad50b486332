import itertools
import math

import torch
import torch.nn.functional as F


def ranking_loss__right(scores):
    """Right."""
    k = scores.shape[1]
    leads = torch.cat([scores[:, :-d] - scores[:, d:] for d in range(1, k)], 1)
    return torch.logaddexp(torch.zeros_like(leads), -leads).mean(1)


def ranking_loss__neighbours_only(scores):
    """It uses only the adjacent pairs of the ranking."""
    return F.softplus(scores.diff(dim=-1)).mean(-1)


def ranking_loss__diagonal_in_sum(scores):
    """The triangle keeps its diagonal, adding log 2 for each response to the sum."""
    k = scores.shape[-1]
    table = -F.logsigmoid(scores[:, :, None] - scores[:, None])
    return table.triu().sum((1, 2)) / math.comb(k, 2)


def ranking_loss__sum_and_log_sigmoid(scores):
    """It sums over the pairs, and also takes log(sigmoid), which reaches inf."""
    pairs = itertools.combinations(scores.unbind(1), 2)
    return sum(-torch.log(torch.sigmoid(a - b)) for a, b in pairs)


def margin_loss__right(chosen, rejected, margin):
    """Right."""
    lead = torch.einsum("po->p", chosen - rejected) - margin
    return F.binary_cross_entropy_with_logits(lead, torch.ones_like(lead))


def margin_loss__squeezes_one_side(chosen, rejected, margin):
    """Only chosen is squeezed, so it still broadcasts to (pair, pair)."""
    return -F.logsigmoid(chosen.squeeze(-1) - rejected - margin).mean()


def margin_loss__margin_outside(chosen, rejected, margin):
    """It subtracts the margin outside the log-sigmoid."""
    return -(F.logsigmoid((chosen - rejected).flatten()) - margin).mean()


def margin_loss__margin_added_and_sum(chosen, rejected, margin):
    """It adds the margin to the lead, and also sums over the pairs."""
    return F.softplus(rejected - chosen - margin.view(-1, 1)).sum()
