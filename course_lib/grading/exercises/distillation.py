"""The exercise on distillation, for chapter 09."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from course_lib.core import Policy, Problem, Route, Update, World
from course_lib.exact import Target
from course_lib.grading.exercise import Exercise, Function, Inputs, Mistake, Plug
from course_lib.grading.exercises.inputs import draws, floats, real
from course_lib.grading.exercises.target import terms
from course_lib.grading.trial import group_in
from course_lib.maths import mean_over_tokens

RULED_OUT = -50.0  # the logit of a token that cannot follow a prefix


@dataclass
class WholeRowDistill(Route):
    """A policy scores only a batch's tokens, so its rows of logits come from the enumeration."""

    loss: Function
    world: World
    beta: float

    def prepare(self, problem: Problem) -> None:
        listed = self.world.enumeration.batch
        tokens, self._is_real = listed.tokens, listed.mask > 0
        self._words = int(tokens.max()) + 1
        self._prefix = torch.arange(len(tokens))[:, None, None].expand_as(tokens).clone()
        count = len(tokens)
        for t in range(1, tokens.shape[-1]):
            key = self._prefix[..., t - 1] * self._words + tokens[..., t - 1]
            distinct, number = key.unique(return_inverse=True)
            self._prefix[..., t], count = count + number, count + len(distinct)
        self._count, self._places = count, (self._prefix * self._words + tokens)[self._is_real]
        self._teacher = self._rows(Target(self.world, self.beta).policy)

    def _rows(self, policy: Policy) -> Tensor:
        logp = policy.logp(self.world.enumeration.batch)[self._is_real].clamp_min(RULED_OUT)
        table = logp.new_full((self._count * self._words,), RULED_OUT)
        table = table.scatter_reduce(0, self._places, logp, "mean", include_self=False)
        return table.view(self._count, self._words)

    def step(self, policy: Policy, problem: Problem) -> Iterator[Update]:
        batch = policy.sample(problem.prompts, group_in(self.world))
        prompts, mask = torch.arange(len(problem.prompts))[:, None], batch.mask.flatten(0, 1)
        visited = self._prefix[prompts, self.world.locate(batch)].flatten(0, 1)[:, : mask.shape[-1]]
        yield Update(self.loss(self._rows(policy)[visited], self._teacher[visited], mask))


def over_responses(per_prefix: Tensor, mask: Tensor) -> Tensor:
    return real(per_prefix, mask).sum(-1).mean()


def distilling(term: Function = terms, total: Function = over_responses) -> Function:
    return lambda student, teacher, mask: total(
        term(student.log_softmax(-1), teacher.detach().log_softmax(-1)).sum(-1), mask
    )


def rows_of_logits() -> Iterator[Inputs]:
    for student, teacher in [([1, 0], [0, 2]), ([900, 0], [1, 0]), ([1, 0], [900, 0])]:
        logits = {"student_logits": floats([[student]]), "teacher_logits": floats([[teacher]])}
        yield logits | {"mask": floats([[1]])}
    for draw in draws(2, least=2):
        yield {
            "student_logits": draw.normal(4),
            "teacher_logits": draw.normal(4),
            "mask": draw.mask(),
        }


distill_loss = Exercise(
    "distill_loss",
    solution=distilling(),
    cases=rows_of_logits,
    gradient=["student_logits", "teacher_logits"],
    plug=Plug(WholeRowDistill),
    hints=[
        "Turn both sets of logits into log-probabilities, along the vocabulary.",
        "At each prefix the KL is Σ p (log p − log q), where p is the student.",
        "Mask it, sum over the tokens and average over the responses. Detach only the teacher.",
    ],
    mistakes=[
        Mistake(
            "kl-reversed",
            "That is KL(teacher ‖ student). It is what `kl_div(student, teacher)` computes, since "
            "that function takes its arguments in the other order.",
            distilling(lambda logp, logq: terms(logq, logp)),
        ),
        Mistake(
            "teacher-not-detached",
            "The gradient also reaches the teacher. If the two share any weights, the teacher "
            "will move to meet the student.",
            lambda s, t, mask: over_responses(
                terms(s.log_softmax(-1), t.log_softmax(-1)).sum(-1), mask
            ),
        ),
        Mistake(
            "k1-in-loss",
            "With the probabilities in front detached, this is the average of k1 as a loss, and "
            "its gradient is zero. In an exact sum they must carry a gradient too.",
            distilling(lambda logp, logq: logp.exp().detach() * (logp - logq)),
        ),
        Mistake(
            "logits-not-normalised",
            "A difference of logits is not a difference of log-probabilities. Use `log_softmax`.",
            lambda s, t, mask: over_responses((s.softmax(-1) * (s - t.detach())).sum(-1), mask),
        ),
        Mistake(
            "padding-counted",
            "The padding's rows are in the sum.",
            distilling(total=lambda per_prefix, mask: per_prefix.sum(-1).mean()),
        ),
        Mistake(
            "mean-not-sum",
            "That is the mean over tokens. A response's KL is the sum of its tokens'.",
            distilling(total=mean_over_tokens),
        ),
        Mistake(
            "log-of-softmax-underflow",
            "A tiny probability rounds to 0 on the way. Stay with logs, from `log_softmax`.",
            distilling(lambda logp, logq: terms(logp.exp().log(), logq.exp().log())),
            numerical=True,
        ),
        Mistake(
            "mean-not-sum",
            "That is the mean over every column. Sum along a response first.",
            distilling(total=lambda per_prefix, mask: real(per_prefix, mask).mean()),
        ),
    ],
)
