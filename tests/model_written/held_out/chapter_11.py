import math

import torch
import torch.nn.functional as F


def grammar_logp__right(logits, allowed, tokens):
    """Right."""
    rows = zip(logits, allowed, tokens, strict=False)
    return torch.stack([row[t] - torch.logsumexp(row[ok], 0) for row, ok, t in rows])


def grammar_logp__mask_after_softmax(logits, allowed, tokens):
    """It masks after the softmax and does not renormalise."""
    logp = F.log_softmax(logits, -1).masked_fill(~allowed, -math.inf)
    return logp[torch.arange(len(tokens)), tokens]


def grammar_logp__masked_softmax_epsilon(logits, allowed, tokens):
    """It renormalises probabilities with an epsilon, which fails when a banned word dominates."""
    probs = F.softmax(logits, -1) * allowed
    probs = probs / (probs.sum(-1, keepdim=True) + 1e-13)
    return probs.gather(1, tokens.view(-1, 1)).view(-1).log()


def grammar_logp__fills_in_place(logits, allowed, tokens):
    """It writes minus infinity into the caller's logits in place."""
    logits.data[~allowed] = -math.inf
    return -F.cross_entropy(logits, tokens, reduction="none")


def sequence_logp__right(logits, ids, is_response):
    """Right."""
    labels = F.pad(ids.masked_fill(is_response == 0, -100)[:, 1:], (0, 1), value=-100)
    return -F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)


def sequence_logp__mask_not_shifted(logits, ids, is_response):
    """The ids are shifted but the mask is cut from the wrong end."""
    logp = logits[:, :-1].log_softmax(-1).take_along_dim(ids[:, 1:, None], -1)[..., 0]
    return torch.einsum("rt,rt->r", logp, is_response[:, :-1].to(logp))


def sequence_logp__skips_first_token(logits, ids, is_response):
    """It slices the response out before shifting, so its first token is never scored."""
    out = []
    for row, tok, m in zip(logits, ids, is_response.bool(), strict=False):
        out.append(-F.cross_entropy(row[m][:-1], tok[m][1:], reduction="sum"))
    return torch.stack(out)


def sequence_logp__unshifted_and_mean(logits, ids, is_response):
    """It does not shift the logits, and it averages over the response instead of summing."""
    logp = torch.gather(F.log_softmax(logits, 2), 2, ids.unsqueeze(2)).squeeze(2)
    return (logp * is_response).sum(1) / is_response.sum(1)
