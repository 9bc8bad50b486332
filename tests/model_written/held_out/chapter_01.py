import torch
import torch.nn.functional as F


def token_logp__right(logits, tokens):
    """Right."""
    return -F.cross_entropy(logits.movedim(-1, 1), tokens.long(), reduction="none")


def token_logp__softmax_plus_eps(logits, tokens):
    """It takes log(softmax + 1e-10), which puts a floor under unlikely tokens."""
    probs = F.softmax(logits, dim=-1)
    return torch.log(torch.take_along_dim(probs, tokens[..., None], -1)[..., 0] + 1e-10)


def token_logp__max_not_added_back(logits, tokens):
    """The maximum is subtracted inside the normaliser but not from the picked logit."""
    top = logits.max(-1, keepdim=True).values
    picked = torch.einsum("pgtv,pgtv->pgt", logits, F.one_hot(tokens, logits.size(-1)).to(logits))
    return picked - (logits - top).exp().sum(-1).log()


def token_logp__ignores_token_zero(logits, tokens):
    """It passes ignore_index=0, so token 0 always gets a log-probability of 0."""
    flat = logits.reshape(-1, logits.size(-1))
    nll = F.cross_entropy(flat, tokens.reshape(-1), ignore_index=0, reduction="none")
    return -nll.view(tokens.shape)


def response_logp__right(logp, mask):
    """Right."""
    rows = [lp[m > 0].sum() for lp, m in zip(logp.flatten(0, 1), mask.flatten(0, 1), strict=False)]
    return torch.stack(rows).reshape(logp.shape[:2])


def response_logp__einsum_with_mask(logp, mask):
    """It multiplies by the mask, so minus infinity on the padding gives NaN."""
    return torch.einsum("pgt,pgt->pg", logp, mask.to(logp))


def response_logp__clamps_real_tokens(logp, mask):
    """It clamps at -100 to remove infinities, which changes very unlikely real tokens too."""
    return (logp.clamp(min=-100.0) * mask).sum(dim=2)


def response_logp__mean_and_detached(logp, mask):
    """It averages over the tokens instead of summing, and it drops the gradient."""
    kept = logp.detach().clone()
    kept[mask == 0] = 0
    return kept.sum(-1) / mask.sum(-1)


def response_mask__right(tokens, end):
    """Right."""
    alive = torch.ones(tokens.shape[:-1], dtype=torch.bool)
    columns = []
    for column in tokens.unbind(-1):
        columns.append(alive)
        alive = alive & column.ne(end)
    return torch.stack(columns, -1).float()


def response_mask__argmax_without_end(tokens, end):
    """For a response with no end token argmax gives 0, so only its first token is kept."""
    first = (tokens == end).int().argmax(dim=-1, keepdim=True)
    return (torch.arange(tokens.size(-1)) <= first).float()


def response_mask__rolled_mask(tokens, end):
    """It shifts the mask with roll, so the first token takes the last token's value."""
    return torch.roll((tokens != end).float(), shifts=1, dims=-1)


def response_mask__empty_response_dropped(tokens, end):
    """A response whose first token is the end token is masked out entirely."""
    out = torch.zeros(tokens.shape)
    for p in range(tokens.shape[0]):
        for g in range(tokens.shape[1]):
            words = int((tokens[p, g] != end).sum())
            if words:
                out[p, g, : words + 1] = 1
    return out
