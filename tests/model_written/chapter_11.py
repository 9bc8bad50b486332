import math

import torch
import torch.nn.functional as F


def grammar_logp__right(logits, allowed, tokens):
    """Right."""
    return torch.stack(
        [z[t] - z[ok].logsumexp(0) for z, ok, t in zip(logits, allowed, tokens, strict=False)]
    )


def grammar_logp__mask_after_softmax(logits, allowed, tokens):
    """It masks after the log-softmax and does not renormalise."""
    logp = F.log_softmax(logits, -1).masked_fill(~allowed, -math.inf)
    return logp[torch.arange(len(tokens)), tokens]


def grammar_logp__log_of_mask_eps(logits, allowed, tokens):
    """It adds log(allowed + 1e-8), so a forbidden word with a large logit still leaks."""
    bias = (allowed.to(logits.dtype) + 1e-8).log()
    return -F.cross_entropy(logits + bias, tokens, reduction="none")


def grammar_logp__inverted_and_nll(logits, allowed, tokens):
    """It blocks the allowed words, and also returns minus the log-probability."""
    return F.cross_entropy(logits.masked_fill(allowed, -1e9), tokens, reduction="none")


def sequence_logp__right(logits, ids, is_response):
    """Right."""
    labels = ids.masked_fill(is_response == 0, -100)[:, 1:]
    return -F.cross_entropy(logits[:, :-1].transpose(1, 2), labels, reduction="none").sum(1)


def sequence_logp__mask_not_shifted(logits, ids, is_response):
    """The ids are shifted but the mask is cut like the logits."""
    logp = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return (logp * is_response[:, :-1]).sum(1)


def sequence_logp__no_shift(logits, ids, is_response):
    """It scores each token with the logits at its own position."""
    hot = F.one_hot(ids, logits.shape[-1]) * is_response[..., None]
    return (hot * F.log_softmax(logits, -1)).sum((1, 2))


def sequence_logp__mean_and_log_softmax(logits, ids, is_response):
    """It averages over tokens, and also takes the log of a softmax."""
    chance = logits[:, :-1].softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    keep = is_response[:, 1:]
    return chance.masked_fill(keep == 0, 1).log().sum(1) / keep.sum(1).clamp(min=1)
