import math

import torch
import torch.nn.functional as F


def position_ids__right(mask):
    """Right."""
    return (torch.arange(mask.shape[1]) - mask.argmax(1, keepdim=True)) * mask


def position_ids__padding_gets_one(mask):
    """Padding is filled with 1, as in Hugging Face's generate, instead of 0."""
    return (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)


def position_ids__clip_only(mask):
    """It only clips at 0, so padding on the right keeps the last real position."""
    return torch.clip(torch.cumsum(mask, dim=-1) - 1, min=0)


def position_ids__assumes_left_padding(mask):
    """It counts all of a row's padding as being on the left."""
    out = torch.zeros_like(mask)
    for i, row in enumerate(mask):
        n = int(row.sum())
        out[i, len(row) - n :] = torch.arange(n)
    return out


def chosen_mask__right(tokens, stops, pad):
    """Right."""
    enders, rows = set(stops.tolist()), []
    for row in tokens.tolist():
        rows.append([enders.isdisjoint(row[:t]) for t in range(len(row))])
    return torch.tensor(rows)


def chosen_mask__only_pad_stops(tokens, stops, pad):
    """It looks only for the pad token, so after another stop one pad is counted as chosen."""
    is_eos = tokens == pad
    eos_idx = torch.full((len(tokens),), tokens.size(1))
    eos_idx[is_eos.any(1)] = is_eos.int().argmax(1)[is_eos.any(1)]
    return (torch.arange(tokens.size(1)) <= eos_idx[:, None]).int()


def chosen_mask__pad_stop_dropped(tokens, stops, pad):
    """It also removes every pad token, which drops a chosen end token but not other stops."""
    hit = torch.isin(tokens, stops).long()
    return (hit.cumsum(1) - hit == 0) & (tokens != pad)


def chosen_mask__exclusive_and_first_stop(tokens, stops, pad):
    """It uses only the first of the stop tokens, and leaves the stop itself out."""
    return tokens.ne(stops[0]).long().cumprod(-1)


def sampler_logp__right(logits, tokens, temperature, top_k):
    """Right."""
    beaten_by = (logits[:, None, :] > logits[:, :, None]).sum(-1)
    scaled = torch.where(beaten_by < top_k, logits / temperature, -math.inf)
    return -F.cross_entropy(scaled, tokens, reduction="none")


def sampler_logp__drops_kth(logits, tokens, temperature, top_k):
    """It removes logits at or below the k-th largest, so only k - 1 are kept."""
    z = logits / temperature
    z = z.masked_fill(z <= torch.topk(z, top_k)[0][..., -1, None], -math.inf)
    return z.log_softmax(-1)[range(len(tokens)), tokens]


def sampler_logp__normaliser_untempered(logits, tokens, temperature, top_k):
    """The temperature is applied to the picked logit but not to the normaliser."""
    picked = logits.gather(1, tokens[:, None])[:, 0] / temperature
    return picked - logits.topk(top_k).values.logsumexp(1)


def sampler_logp__times_temperature_no_renorm(logits, tokens, temperature, top_k):
    """It multiplies by the temperature, and filters after the softmax without renormalising."""
    probs = F.softmax(logits * temperature, -1)
    top, where = probs.topk(top_k)
    kept = torch.zeros_like(probs).scatter(1, where, top)
    return kept.gather(1, tokens.unsqueeze(1)).squeeze(1).log()


def steady_logp__right(model, hidden, tokens):
    """Right."""
    for module in model.modules():
        module.training = False
    return torch.distributions.Categorical(logits=model(hidden)).log_prob(tokens)


def steady_logp__eval_keeps_no_grad(model, hidden, tokens):
    """It calls eval but keeps no_grad, so there is no gradient."""
    model.eval()
    with torch.no_grad():
        return -F.cross_entropy(model(hidden), tokens, reduction="none")


def steady_logp__top_flag_only(model, hidden, tokens):
    """It sets training to False on the top module only, so the dropout inside stays on."""
    model.training = False
    return F.log_softmax(model(hidden), 1)[torch.arange(len(tokens)), tokens]


def steady_logp__fixed_seed(model, hidden, tokens):
    """It fixes the seed instead of turning dropout off, so it is repeatable but still dropped
    out."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        logits = model(hidden)
    return -F.nll_loss(logits.log_softmax(-1), tokens, reduction="none")


def estimated_distance__right(ref_rewards, rewards, drift, beta):
    """Right."""
    out = []
    for ref, r, d in zip(ref_rewards, rewards, drift, strict=False):
        best = ref.max()
        out.append(((ref - best) / beta).exp().mean().log() + (d + (best - r) / beta).mean())
    return torch.stack(out)


def estimated_distance__wrong_sample_count(ref_rewards, rewards, drift, beta):
    """The estimate of log Z divides by the policy's n samples instead of the reference's m."""
    log_z = torch.logsumexp(ref_rewards / beta, 1) - math.log(rewards.shape[1])
    return drift.mean(1) - rewards.mean(1) / beta + log_z


def estimated_distance__objective_gap(ref_rewards, rewards, drift, beta):
    """It returns the gap in the objective, which is beta times the KL."""
    best = beta * (torch.logsumexp(ref_rewards / beta, -1) - math.log(ref_rewards.size(-1)))
    return best - (rewards - beta * drift).mean(-1)


def estimated_distance__naive_exp_and_clamped(ref_rewards, rewards, drift, beta):
    """It exponentiates with no shift, which overflows, and it clamps a negative estimate to 0."""
    log_z = torch.log(torch.mean(torch.exp(ref_rewards / beta), axis=1))
    return F.relu(log_z + torch.mean(drift - rewards / beta, axis=1))
