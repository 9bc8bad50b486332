"""RLHF's four models, on any network: the reference, the policy, a critic and a reward model."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from course_lib.core import Batch
from course_lib.core.shapes import PerSample, PerToken, Scalar
from course_lib.hardware.memory import explaining_memory
from course_lib.models.batch import TextBatch
from course_lib.models.language import Language
from course_lib.models.network import Network

SETTINGS = "the size of the batch, or the world's max_tokens"


class TextPolicy:
    def __init__(self, language: Language, network: Network) -> None:
        self.language, self.network = language, network

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.network.trained()

    @explaining_memory(SETTINGS)
    def sample(self, prompts: Sequence[str], group: int) -> TextBatch:
        batch = self.language.blank(prompts, group)
        batch.pool.sampler_logp = self.network.sample(batch, self.language.ends)
        return batch

    @explaining_memory(SETTINGS)
    @torch.no_grad()
    def greedy(self, prompts: Sequence[str]) -> TextBatch:
        batch = self.language.blank(prompts, 1)
        batch.pool.is_greedy = True
        self.network.sample(batch, self.language.ends)
        return batch

    @explaining_memory(SETTINGS)
    def logp(self, batch: Batch) -> PerToken:
        ours = self.language.own(batch)
        return self.network.logp(ours.pool, ours.responses).unflatten(0, ours.index.shape)


class TextReference(TextPolicy):
    """It never changes, so it scores each response once."""

    def sample(self, prompts: Sequence[str], group: int) -> TextBatch:
        batch = super().sample(prompts, group)
        # In mixed precision, sampling rounds otherwise than a policy's scoring of the same text.
        if batch.pool.sampler_logp is not None and not self.network.is_mixed:
            batch.pool.cache("reference", False).store(batch.responses, batch.pool.sampler_logp)
        return batch

    @explaining_memory(SETTINGS)
    def logp(self, batch: Batch) -> PerToken:
        ours = self.language.own(batch)
        cache = ours.pool.cache("reference", self.network.is_mixed)
        missing = cache.missing(ours.index)
        if len(missing):
            cache.store(missing, self.network.logp(ours.pool, missing))
        return cache.fetch(ours.index)


class LinearHead:
    """A network whose output layer is `head`, of the shape (*rows, width). It starts at 0."""

    def __init__(self, network: Network, *rows: int) -> None:
        zeros = torch.zeros(*rows, network.width, dtype=torch.float32, device=network.device)
        self.network, self.head = network, nn.Parameter(zeros)

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self.network.trained()
        yield self.head

    def penalty(self) -> Scalar:
        return self.head.square().sum().cpu() / 2


class _ValueHead(LinearHead):
    def __init__(self, language: Language, network: Network) -> None:
        super().__init__(network)
        self.language = language

    @explaining_memory(SETTINGS)
    def _values(self, batch: Batch, whole: bool) -> Tensor:
        ours = self.language.own(batch)
        values = self.network.values(ours.pool, ours.responses, self.head, whole)
        return values.unflatten(0, ours.index.shape)


class TextCritic(_ValueHead):
    def __call__(self, batch: Batch) -> PerToken:
        return self._values(batch, whole=False)


class TextRewardModel(_ValueHead):
    """A response's score is the output at its last token."""

    def __call__(self, batch: Batch) -> PerSample:
        lengths = batch.mask.sum(-1, keepdim=True).long()
        return self._values(batch, whole=True).gather(-1, lengths)[..., 0]

    def as_critic(self) -> TextCritic:
        """A copy that gives its output at every prefix, and is trained separately."""
        critic = TextCritic(self.language, self.network.trainable())
        critic.head.data.copy_(self.head.data)
        return critic
