import math

import torch
import torch.nn.functional as F


def position_ids__right(mask):
    """Right."""
    return (torch.arange(mask.shape[1]) - mask.argmax(1, keepdim=True)) * mask


def position_ids__padding_gets_one(mask):
    """Padding gets 1, as in Hugging Face's generate, instead of 0."""
    return (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)


def position_ids__right_padding_repeats(mask):
    """It only clamps at 0, so padding on the right repeats the last position."""
    return (mask.cumsum(-1) - 1).clamp(min=0)


def position_ids__from_one(mask):
    """It numbers the real tokens from 1."""
    return torch.cumsum(mask, 1) * mask


def chosen_mask__right(tokens, stops, pad):
    """Right."""
    ends = set(stops.tolist())
    rows = [[ends.isdisjoint(row[:t]) for t in range(len(row))] for row in tokens.tolist()]
    return torch.tensor(rows)


def chosen_mask__pad_is_the_only_stop(tokens, stops, pad):
    """It ends only at the first pad, so a pad after another stop counts as chosen."""
    hit = (tokens == pad).long()
    return hit.cumsum(-1) - hit == 0


def chosen_mask__and_not_pad(tokens, stops, pad):
    """It also masks every pad, so a chosen end token is dropped but other stops stay."""
    hit = torch.isin(tokens, stops).long()
    return (hit.cumsum(-1) - hit == 0) & (tokens != pad)


def chosen_mask__argmax_and_exclusive(tokens, stops, pad):
    """It drops the stop token, and also masks the whole of a row with no stop."""
    first = (tokens[..., None] == stops).any(-1).int().argmax(-1)
    return torch.arange(tokens.shape[1])[None] < first[:, None]


def sampler_logp__right(logits, tokens, temperature, top_k):
    """Right."""
    values, order = logits.sort(-1, descending=True)
    return F.log_softmax(values[:, :top_k] / temperature, -1)[order[:, :top_k] == tokens[:, None]]


def sampler_logp__threshold_before_temperature(logits, tokens, temperature, top_k):
    """The cut-off comes from unscaled logits but is applied to scaled."""
    z = logits / temperature
    kth = logits.topk(min(top_k, logits.shape[-1])).values[:, -1:]
    return z.masked_fill(z < kth, -math.inf).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def sampler_logp__ignores_top_k(logits, tokens, temperature, top_k):
    """It applies the temperature but normalises over the whole vocabulary."""
    return -F.cross_entropy(logits / temperature, tokens, reduction="none")


def sampler_logp__late_temperature_and_drops_kth(logits, tokens, temperature, top_k):
    """It divides after the log-softmax, and also drops the k-th logit."""
    kth = logits.topk(min(top_k, logits.shape[-1])).values[:, -1:]
    logp = logits.masked_fill(logits <= kth, -1e9).log_softmax(-1) / temperature
    return logp[torch.arange(len(tokens)), tokens]


def steady_logp__right(model, hidden, tokens):
    """Right."""
    for module in model.modules():
        module.training = False
    return torch.distributions.Categorical(logits=model(hidden)).log_prob(tokens)


def steady_logp__eval_keeps_no_grad(model, hidden, tokens):
    """It calls eval but keeps no_grad, so there is no gradient."""
    with torch.no_grad():
        return -F.cross_entropy(model.eval()(hidden), tokens, reduction="none")


def steady_logp__top_flag_only(model, hidden, tokens):
    """It clears the training flag of the top module only, so inner dropout stays on."""
    model.training = False
    return model(hidden).log_softmax(-1)[torch.arange(len(tokens)), tokens]


def steady_logp__fixed_seed(model, hidden, tokens):
    """It fixes the seed instead of turning dropout off, so the answer is steady but wrong."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        logits = model(hidden)
    return -F.nll_loss(logits.log_softmax(-1), tokens, reduction="none")


def estimated_distance__right(ref_rewards, rewards, drift, beta):
    """Right."""
    out = []
    for ref, r, d in zip(ref_rewards.double(), rewards.double(), drift.double(), strict=False):
        top = ref.max()
        out.append(((ref - top) / beta).exp().mean().log() + (d - (r - top) / beta).mean())
    return torch.stack(out).to(rewards.dtype)


def estimated_distance__log_n_for_log_m(ref_rewards, rewards, drift, beta):
    """Z's mean divides by the policy's sample count n instead of m."""
    log_z = torch.logsumexp(ref_rewards / beta, -1) - math.log(rewards.shape[-1])
    return log_z + (drift - rewards / beta).mean(-1)


def estimated_distance__times_beta(ref_rewards, rewards, drift, beta):
    """It returns the gap in the objective, which is beta times the KL."""
    log_z = torch.logsumexp(ref_rewards / beta, -1) - math.log(ref_rewards.shape[-1])
    return beta * log_z - (rewards - beta * drift).mean(-1)


def estimated_distance__raw_exp_and_clamped(ref_rewards, rewards, drift, beta):
    """Its raw exp overflows, and it also clamps negative estimates to 0."""
    return F.relu((ref_rewards / beta).exp().mean(1).log() - rewards.mean(1) / beta + drift.mean(1))
