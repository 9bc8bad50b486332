"""Means and log Z from samples, each with its standard error. Samples lie along the last axis."""

import math
from typing import NamedTuple

from torch import Tensor

from course_lib.core.shapes import PerPrompt, PerSample


class WithError(NamedTuple):
    value: PerPrompt
    error: PerPrompt


def sample_mean(values: PerSample) -> WithError:
    """mean ± sd / √n"""
    return WithError(values.mean(-1), values.std(-1) / math.sqrt(values.shape[-1]))


def log_mean_weight(log_weight: PerSample) -> WithError:
    """log (1/n) Σ w ± sd(w) / (mean(w) √n). With w = exp(r/β) on π_ref's samples, this is log Z."""
    count = log_weight.shape[-1]
    relative = count * log_weight.softmax(-1)
    return WithError(log_weight.logsumexp(-1) - math.log(count), sample_mean(relative).error)


def effective_sample_size(log_weight: PerSample) -> Tensor:
    """(Σ w)² / Σ w²: n if the weights are equal, and 1 if one sample holds them all."""
    return 1 / log_weight.softmax(-1).square().sum(-1)
