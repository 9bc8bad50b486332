"""RLHF's four models, each on a GPT-2 body: the reference, the policy, a reward model, a critic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from course_lib.core import Batch
from course_lib.core.shapes import PerSample, PerToken, Scalar
from course_lib.hardware.memory import explaining_memory
from course_lib.worlds.free.batch import Pool, TextBatch
from course_lib.worlds.free.language import Language
from course_lib.worlds.free.reading import (
    ByToken,
    Reading,
    Responses,
    chunk_size,
    in_chunks,
    read_in_chunks,
)
from course_lib.worlds.free.writing import Writing
from course_lib.worlds.network import vocabulary
from course_lib.worlds.network.body import Body
from course_lib.worlds.network.products import Tape, fingerprint, is_fast

SETTINGS = "the size of the batch, or the world's max_tokens"


class TextModel:
    def __init__(self, language: Language, body: Body) -> None:
        self.language, self.body = language, body

    def _write(self, batch: TextBatch) -> ByToken:
        def write(responses: Responses) -> ByToken:
            return Writing(self.body, batch.pool, responses, self.language.ends, None).logp

        return in_chunks(write, self.body, batch.pool, batch.index.flatten())

    def _score_all(self, pool: Pool, responses: Responses) -> ByToken:
        return read_in_chunks(partial(self._score, pool), self.body, pool, responses)

    def _score(self, pool: Pool, responses: Responses, taped: "_Sampled | None" = None) -> ByToken:
        tape, known = (taped.tape, taped.softmax) if taped else (None, None)
        read = Reading(self.body, pool, responses, whole=False, tape=tape)
        tokens = pool.tokens[responses].to(self.body.device)[read.line, read.step]
        logp = vocabulary.token_logp(read.hidden, self.body.words, read.rows, tokens, known)
        return read.by_token(logp)


class TextReference(TextModel):
    """It never changes, so it scores each response once."""

    @explaining_memory(SETTINGS)
    def sample(self, prompts: Sequence[str], group: int) -> Batch:
        batch = self.language.blank(prompts, group)
        logp = self._write(batch)
        if not self.body.is_mixed:  # or it would differ from a policy's scoring of the same text
            batch.pool.memo("reference", False).store(batch.index.flatten(), logp)
        return batch

    @explaining_memory(SETTINGS)
    def logp(self, batch: Batch) -> PerToken:
        ours = self.language.own(batch)
        memo = ours.pool.memo("reference", self.body.is_mixed)
        missing = memo.missing(ours.index)
        if len(missing):
            memo.store(missing, self._score_all(ours.pool, missing))
        return memo.fetch(ours.index)


@dataclass(frozen=True)
class _Sampled:
    """What sampling a policy's latest batch computed. It holds until a weight changes."""

    batch: TextBatch
    weights: list[int]
    logp: ByToken
    tape: Tape | None = None
    softmax: vocabulary.Softmax | None = None


class TextPolicy(TextModel):
    _sampled: _Sampled | None = None

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.body.trained()

    @explaining_memory(SETTINGS)
    def sample(self, prompts: Sequence[str], group: int) -> Batch:
        batch, self._sampled = self.language.blank(prompts, group), None
        pool, responses = batch.pool, batch.index.flatten()
        if not self._may_reuse():
            self._write(batch)
            return batch
        weights = fingerprint(self.parameters())
        fits = (
            len(responses) <= chunk_size(self.body, pool)
            and pool.tokens.numel() <= vocabulary.MOST_KEPT
        )
        if fits and torch.is_grad_enabled():
            tape = Tape()
            written = Writing(self.body, pool, responses, self.language.ends, tape)
            tape.is_recording = False
            self._sampled = _Sampled(batch, weights, written.logp, tape, written.softmax)
        else:
            self._sampled = _Sampled(batch, weights, self._write(batch))
        return batch

    @explaining_memory(SETTINGS)
    def logp(self, batch: Batch) -> PerToken:
        ours = self.language.own(batch)
        pool, responses, sampled = ours.pool, ours.index.flatten(), self._unchanged_since(ours)
        if sampled and not torch.is_grad_enabled():
            logp = sampled.logp.clone()
        elif sampled and sampled.tape:
            logp = self._score(pool, responses, sampled)
        else:
            distinct, places = responses.unique(return_inverse=True)
            logp = self._score_all(pool, distinct)[places]
        return logp.unflatten(0, ours.index.shape)

    def _may_reuse(self) -> bool:
        return is_fast(self.body.words) and not self.body.is_mixed

    def _unchanged_since(self, batch: TextBatch) -> _Sampled | None:
        if self._sampled is None or self._sampled.batch is not batch or not self._may_reuse():
            return None
        if self._sampled.weights != fingerprint(self.parameters()):
            self._sampled = None
        return self._sampled


class _Scorer(TextModel):
    """A body with one number, in place of the vocabulary, as its output layer."""

    def __init__(self, language: Language, body: Body, head: Tensor | None = None) -> None:
        super().__init__(language, body)
        start = torch.zeros_like(body.words[0]) if head is None else head.detach().clone()
        self.head = nn.Parameter(start)

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self.body.trained()
        yield self.head

    @explaining_memory(SETTINGS)
    def _values(self, batch: Batch, whole: bool) -> PerToken:
        ours = self.language.own(batch)

        def values(responses: Responses) -> ByToken:
            read = Reading(self.body, ours.pool, responses, whole)
            return read.by_token((read.hidden @ self.head)[read.rows])

        found = read_in_chunks(values, self.body, ours.pool, ours.index.flatten())
        return found.unflatten(0, ours.index.shape)


class TextCritic(_Scorer):
    def __call__(self, batch: Batch) -> PerToken:
        return self._values(batch, whole=False)


class TextRewardModel(_Scorer):
    """A response's score is the output at its last token."""

    def __call__(self, batch: Batch) -> PerSample:
        lengths = batch.mask.sum(-1, keepdim=True).long()
        return self._values(batch, whole=True).gather(-1, lengths)[..., 0]

    def penalty(self) -> Scalar:
        return self.head.square().sum().cpu() / 2

    def as_critic(self) -> TextCritic:
        """A copy that gives its output at every prefix, and goes on to be trained apart."""
        return TextCritic(self.language, self.body.trainable(), self.head)
