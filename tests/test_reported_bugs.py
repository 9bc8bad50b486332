"""Bugs that real libraries shipped, written as their authors might have, and not as we store them.

Each must be caught under its name. The figures beside them were worked out apart from the grader.
"""

import pytest
import torch
from pytest import approx
from torch.nn.functional import logsigmoid

from course_lib.grading.exercises import BY_NAME
from course_lib.grading.exercises.inputs import floats
from course_lib.grading.judge import judge


def looked_up(logits, tokens):
    return torch.log_softmax(logits, -1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def gae_masked_last(rewards, values, mask, gamma, lam):
    last, out = 0, []
    for t in reversed(range(mask.size(-1))):
        after = values[..., t + 1] if t + 1 < mask.size(-1) else 0.0
        last = rewards[..., t] + gamma * after - values[..., t] + gamma * lam * last
        out.insert(0, last)
    return torch.stack(out, -1) * mask


def min_first(logp, old, advantage, low, high):
    ratio = torch.exp(logp - old)
    return -torch.min(ratio, torch.clamp(ratio, 1 - low, 1 + high)) * advantage


def with_epsilon(epsilon):
    def advantage(reward, group):
        rows = reward.view(-1, group)
        mean, std = (x.repeat_interleave(group) for x in (rows.mean(1), rows.std(1)))
        return (reward - mean) / (std + epsilon)

    return advantage


def with_threshold(reward, group):
    rows = reward.view(-1, group)
    centred = rows - rows.mean(1, keepdim=True)
    std = (centred.square().sum(1, keepdim=True) / (group - 1)).sqrt()
    return torch.where(std < 1e-6, 0.0, centred / std).flatten()


def dpo(per_side, log_sigmoid=logsigmoid):
    def loss(logp, ref_logp, mask, beta):
        chosen, rejected = per_side((logp - ref_logp) * mask, mask).unbind(1)
        return -log_sigmoid(beta * (chosen - rejected))

    return loss


def step_kl_controller(beta, logp, old_logp, ref_logp, target, horizon):
    error = float((0.5 * (logp - old_logp) ** 2).mean()) / target - 1
    return beta * (1 + min(0.2, max(-0.2, error)) * len(logp) / horizon)


def top_k_only(logits, tokens, temperature, k):
    kept = torch.full_like(logits, -torch.inf).scatter(1, logits.topk(k).indices, 0.0)
    return looked_up(logits + kept, tokens)


def k3(logp, ref_logp):
    return torch.exp(ref_logp - logp) - (ref_logp - logp) - 1


BUGS = [
    ("left-pad-no-position-ids", "position_ids", lambda m: torch.ones_like(m).cumsum(1) - 1),
    (
        "mask-shifted-wrong-way",
        "sequence_logp",
        lambda z, ids, mask: (looked_up(z[:, :-1], ids[:, 1:]) * mask[:, :-1]).sum(1),
    ),
    ("k3-exp-overflow", "capped_k3", lambda p, ref, cap: torch.clamp(k3(p, ref), -cap, cap)),
    ("k1-in-loss", "kl_loss", lambda p, ref: p.sum(-1) - ref.sum(-1)),
    ("k3-in-loss-biased-gradient", "kl_loss", lambda p, ref: k3(p, ref).sum(-1)),
    ("kl-loss-detached", "kl_loss", torch.no_grad()(lambda p, ref: k3(p, ref).sum(-1))),
    ("gae-bootstraps-past-eos", "discounted_gae", gae_masked_last),
    ("reward-instead-of-return", "discounted_gae", lambda r, v, mask, *_: (r - v) * mask),
    ("min-before-advantage", "ppo_loss", min_first),
    ("dropout-moves-ratio", "steady_logp", lambda model, h, y: looked_up(model(h), y)),
    ("constant-group-roundoff", "grpo_advantage", with_epsilon(1e-8)),
    ("constant-group-roundoff", "grpo_advantage", with_epsilon(1e-6)),
    ("constant-group-roundoff", "grpo_advantage", with_threshold),
    ("normalised-across-prompts", "grpo_advantage", lambda r, _: (r - r.mean()) / (r.std() + 1e-8)),
    (
        "mean-of-microbatch-means",
        "microbatch_loss",
        lambda x, masks, i: x[masks[i].bool()].mean() / masks.size(0),
    ),
    ("dpo-mean-logprobs", "dpo_loss", dpo(lambda x, mask: x.sum(-1) / mask.sum(-1))),
    (
        "dpo-mean-logprobs",
        "dpo_loss",
        dpo(lambda x, m: x.sum(-1) / m.sum(-1), lambda x: x.sigmoid().log()),
    ),
    (
        "log-of-sigmoid-overflow",
        "dpo_loss",
        dpo(lambda x, _: x.sum(-1), lambda x: -(1 + (-x).exp()).log()),
    ),
    ("controller-fed-wrong-kl", "next_beta", step_kl_controller),
    ("temperature-not-in-scoring", "sampler_logp", top_k_only),
    ("truncated-sampling-full-scoring", "sampler_logp", lambda z, y, t, k: looked_up(z / t, y)),
    ("pad-equals-eos-drops-eos", "chosen_mask", lambda tokens, _, pad: tokens.ne(pad).float()),
]


@pytest.mark.parametrize(("mistake", "name", "answer"), BUGS, ids=[bug[0] for bug in BUGS])
def test_it_is_caught_and_named(mistake, name, answer):
    result = judge(BY_NAME[name], answer)
    assert (result.status, result.mistake) == ("fail", mistake), result.message


@pytest.mark.parametrize(
    ("name", "arguments", "right"),
    [
        ("discounted_gae", ([0, 1, 0], [0.5, 0.5, 2], [1, 1, 0], 1.0, 0.95), [0.475, 0.5, 0]),
        ("discounted_gae", ([0, 0, 1], [0.2, 0.4, 0.6], [1, 1, 1], 1.0, 1.0), [0.8, 0.6, 0.4]),
        ("ppo_loss", ([0.405465, -0.693147], [0, 0], [-1, -1], 0.2, 0.2), [1.5, 0.8]),
        ("grpo_advantage", ([0, 1, 10, 11], 2), [-0.7071, 0.7071, -0.7071, 0.7071]),
        ("microbatch_loss", ([[4, 0, 0]], [[[1, 0, 0]], [[1, 1, 1]]], 0), [1.0]),
        ("next_beta", (0.1, [0] * 100, [0] * 100, [-0.5341] * 100, 0.1, 1000), [0.102]),
        (
            "dpo_loss",
            ([[[-1] * 3] * 2], [[[-2] * 3, [-3] * 3]], [[[1, 1, 1], [1, 0, 0]]], 0.5),
            [0.4741],
        ),
    ],
)
def test_the_solution_gives_the_pencil_figure(name, arguments, right):
    tensors = [floats(x) if isinstance(x, list) else x for x in arguments]
    assert BY_NAME[name].solution(*tensors).flatten().tolist() == approx(right, abs=1e-4)
