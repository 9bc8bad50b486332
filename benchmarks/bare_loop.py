"""The race's updates as a plain PyTorch script would do them, with nothing measured.

It shares no code with course_lib. It needs a full table: every sequence of one length.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

BETA, GROUP, BATCH, DATA, CLIP, LAM = 0.5, 8, 128, 100_000, 0.2, 0.95
ROUTES = (
    *("exact", "reinforce", "rloo", "ppo", "grpo", "grpo-no-std", "grpo-kl-in-reward"),
    *("dpo-population", "dpo", "rejection", "distill"),
)


class Bare:
    """`p_ref` and `reward` are (prompt, token, token, ...). A policy is (prefix, token) logits."""

    def __init__(self, p_ref: Tensor, reward: Tensor) -> None:
        self.prompts, self.vocabulary, self.length = len(p_ref), p_ref.shape[1], p_ref.dim() - 1
        self.reward = reward.flatten(1)
        self.ref = self.logits_for(p_ref)
        self.teacher = self.logits_for(p_ref * (reward / BETA).exp())
        self.per_prompt = len(self.ref) // self.prompts
        self.roots = torch.arange(self.prompts)[:, None] * self.per_prompt
        self.every = self.spell(torch.arange(self.reward.shape[1]).expand(self.prompts, -1))

    def logits_for(self, weight: Tensor) -> Tensor:
        size = self.vocabulary
        levels = [
            weight.reshape(self.prompts, size**t, size, -1).sum(-1) for t in range(self.length)
        ]
        return torch.cat(levels, 1).flatten(0, 1).log().log_softmax(-1)

    def spell(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The prefixes and tokens of responses that are given by number."""
        powers = self.vocabulary ** torch.arange(self.length)
        heads = index[..., None] // powers.flip(0)
        prefixes = self.roots[..., None] + powers.cumsum(0) - powers + heads // self.vocabulary
        return prefixes, heads % self.vocabulary

    @torch.no_grad()
    def sample(self, logits: Tensor, group: int) -> Tensor:
        index, start = torch.zeros(self.prompts, group, dtype=torch.long), 0
        for t in range(self.length):
            rows = logits[self.roots + start + index].softmax(-1).flatten(0, 1)
            index = index * self.vocabulary + torch.multinomial(rows, 1).view_as(index)
            start += self.vocabulary**t
        return index

    def train(self, route: str, steps: int) -> Tensor:
        """The trained policy's log-probability for every response."""
        logits = self.ref.clone().requires_grad_()
        values = torch.zeros(len(logits), dtype=logits.dtype, requires_grad=True)
        rate = 0.02 if route == "ppo" else 0.05
        optimiser = torch.optim.Adam([logits, values], lr=rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps, 0.02 * rate)
        offline = route in ("exact", "dpo", "dpo-population", "rejection")
        loss_of = self.offline(route) if offline else None
        for _ in range(steps):
            for loss in [loss_of(logits)] if loss_of else self.online(route, logits, values):
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            schedule.step()
        return logits.detach().log_softmax(-1)[self.every].sum(-1)

    def online(self, route: str, logits: Tensor, values: Tensor) -> Iterator[Tensor]:
        index = self.sample(logits, GROUP)
        at, reward = self.spell(index), self.reward.gather(1, index)
        logp = logits.log_softmax(-1)[at]
        old = logp.detach()
        if route == "distill":
            yield -((self.teacher[at] - old) * logp).sum(-1).mean()
            return
        ref = self.ref[at]
        in_loss = route in ("grpo", "grpo-no-std")
        if route == "ppo":
            rewards, before = -BETA * (old - ref), values.detach()[at[0]]
            rewards[..., -1] += reward
            advantage = rewards - before
            for t in reversed(range(self.length - 1)):
                advantage[..., t] += before[..., t + 1] + LAM * advantage[..., t + 1]
        else:
            score = reward if in_loss else reward - BETA * (old - ref).sum(-1)
            if route == "rloo":
                score = score - (score.sum(-1, keepdim=True) - score) / (GROUP - 1)
            if route in ("rloo", "reinforce"):
                yield -(score * logp.sum(-1)).mean()
                return
            score = score - score.mean(-1, keepdim=True)
            if route != "grpo-no-std":
                score = score / (score.std(-1, correction=0, keepdim=True) + 1e-6)
            advantage = score[..., None]
        for epoch in range(4 if route == "ppo" else 2):
            logp = logits.log_softmax(-1)[at] if epoch else logp
            ratio = (logp - old).exp()
            loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            if route == "ppo":
                loss = (loss + (values[at[0]] - advantage - before) ** 2 / 2).sum(-1)
            elif in_loss:
                loss = loss + BETA * ((ref - logp).exp() - 1 - (ref - logp))
            yield loss.mean()

    def offline(self, route: str) -> Callable[[Tensor], Tensor]:
        def logp(logits: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
            return logits.log_softmax(-1)[at].sum(-1)

        ref, reward = logp(self.ref, self.every), self.reward
        if route == "exact":

            def exact(logits: Tensor) -> Tensor:
                own = logp(logits, self.every)
                return -(own.exp() * (reward - BETA * (own - ref))).sum(-1).mean()

            return exact
        if route == "dpo-population":
            wins = (reward[..., None] - reward[:, None]).sigmoid()
            weight = 2 * (ref[..., None] + ref[:, None]).exp() * wins / self.prompts

            def population(logits: Tensor) -> Tensor:
                implied = BETA * (logp(logits, self.every) - ref)
                return -(weight * logsigmoid(implied[..., None] - implied[:, None])).sum()

            return population
        first = torch.multinomial(ref.exp(), DATA, replacement=True)
        if route == "rejection":
            keep = torch.rand(first.shape) < ((reward.gather(1, first) - reward.max()) / BETA).exp()
            kept = [row[mask] for row, mask in zip(first, keep, strict=True)]

            def imitate(logits: Tensor) -> Tensor:
                index = torch.stack([row[torch.randint(len(row), (BATCH,))] for row in kept])
                return -logp(logits, self.spell(index)).mean()

            return imitate
        second = torch.multinomial(ref.exp(), DATA, replacement=True)
        won = (
            torch.rand(first.shape) < (reward.gather(1, first) - reward.gather(1, second)).sigmoid()
        )
        pairs = torch.stack([torch.where(won, first, second), torch.where(won, second, first)], -1)

        def dpo(logits: Tensor) -> Tensor:
            index = pairs[:, torch.randint(DATA, (BATCH,))].flatten(1)
            implied = BETA * (logp(logits, self.spell(index)) - ref.gather(1, index))
            return -logsigmoid(implied[:, 0::2] - implied[:, 1::2]).mean()

        return dpo
