import torch
import torch.nn.functional as F


def token_logp__right(logits, tokens):
    """Right."""
    flat = logits.reshape(-1, logits.shape[-1])
    return -F.cross_entropy(flat, tokens.reshape(-1), reduction="none").reshape(tokens.shape)


def token_logp__log_of_softmax_eps(logits, tokens):
    """It takes log(softmax + 1e-10), which floors unlikely tokens at about -23."""
    chance = torch.take_along_dim(F.softmax(logits, -1), tokens[..., None], -1)
    return torch.log(chance + 1e-10)[..., 0]


def token_logp__normaliser_detached(logits, tokens):
    """The normaliser is detached, so only the chosen logit gets a gradient."""
    hot = F.one_hot(tokens, logits.shape[-1]).to(logits.dtype)
    return torch.einsum("pgtv,pgtv->pgt", hot, logits) - logits.detach().logsumexp(-1)


def token_logp__softmax_over_positions(logits, tokens):
    """It normalises over the positions instead of the vocabulary."""
    return F.log_softmax(logits, dim=2).gather(3, tokens.unsqueeze(3)).squeeze(3)


def response_logp__right(logp, mask):
    """Right."""
    rows = [
        row[m > 0].sum() for row, m in zip(logp.flatten(0, 1), mask.flatten(0, 1), strict=False)
    ]
    return torch.stack(rows).reshape(logp.shape[:2])


def response_logp__times_mask(logp, mask):
    """It multiplies by the mask, so -inf under the padding gives NaN."""
    return torch.einsum("pgt,pgt->pg", logp, mask.to(logp.dtype))


def response_logp__length_mean(logp, mask):
    """It averages over the real tokens instead of summing."""
    return logp.masked_fill(mask == 0, 0).sum(-1) / mask.sum(-1).clamp(min=1)


def response_logp__nan_to_num_no_mask(logp, mask):
    """It zeroes infinities and NaN but ignores the mask, so finite padding counts."""
    return torch.nan_to_num(logp, nan=0.0, posinf=0.0, neginf=0.0).sum(-1)


def response_mask__right(tokens, end):
    """Right."""
    alive, columns = torch.ones(tokens.shape[:-1]), []
    for column in tokens.unbind(-1):
        columns.append(alive)
        alive = alive * (column != end)
    return torch.stack(columns, -1)


def response_mask__argmax_no_end(tokens, end):
    """A response with no end token keeps only its first token, as argmax gives 0."""
    first = (tokens == end).int().argmax(-1, keepdim=True)
    return (torch.arange(tokens.shape[-1]) <= first).float()


def response_mask__cumprod_drops_end(tokens, end):
    """It masks from the first end token on, including that end token."""
    return (tokens != end).long().cumprod(-1).float()


def response_mask__roll_wraps(tokens, end):
    """It shifts with roll, so the first token takes the last position's mask."""
    return torch.roll((tokens != end).float(), 1, -1)
