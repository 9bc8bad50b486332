"""The most memory that a chapter's tensors hold at once, as a GPU would run it. It needs none.

python -m benchmarks.chapter_memory [NOTEBOOK] [--budget gpu] [--bfloat16] [--json]

The cells run on the CPU at full size, by the code that a GPU takes: padded, with no fast paths.
Only time is cut. A run takes two steps, and a matrix product sums 8 of its terms. Of chunks that
keep nothing, such as a large sample's, only the first is computed. The classifier's scores are
random, and asserts are skipped. Products are counted as if nothing had been cut.
"""

import argparse
import ast
import contextlib
import io
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from course_lib import training
from course_lib.hardware import padding
from course_lib.hardware.memory import LiveTensors
from course_lib.models import sentiment
from course_lib.models.batch import Pool
from course_lib.models.gpt2 import scoring
from course_lib.models.gpt2.body import Body
from course_lib.training import Run
from course_lib.worlds import gpt2

CHAPTER_12 = Path(__file__).parent.parent / "notebooks/12_gpt2_free.ipynb"
STEPS, TERMS = 2, 8
PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Counting(TorchDispatchMode):
    """Each operation counts `weight` times, to stand for the steps that were cut."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live, self.operations, self.weight = LiveTensors(), 0.0, 1.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and args[-1].shape[0] > TERMS:
            *bias, left, right = args
            self.operations += self.weight * 2 * left.numel() * right.shape[1]
            short = (*bias, left[:, :TERMS], right[:TERMS])
            result = func(*(part.float() for part in short)).to(left.dtype)
        else:
            result = func(*args, **(kwargs or {}))
        self.live.add([args, result])
        return result

    @contextlib.contextmanager
    def weighted(self, weight: float) -> Iterator[None]:
        before, self.weight = self.weight, weight
        try:
            yield
        finally:
            self.weight = before


class WithoutAsserts(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.Pass:
        return ast.copy_location(ast.Pass(), node)


def cut_short(stack: contextlib.ExitStack, counting: Counting) -> None:
    begin, apply, fit = Run.__init__, Run._advance, training.fit_reward_model
    record, classify = Run._record, sentiment.Classifier.__call__
    in_chunks = scoring.in_chunks
    planned: dict[int, int] = {}

    def short_begin(run: Run, *arguments: Any, **options: Any) -> None:
        planned[id(run)] = options.get("steps") or STEPS
        options["steps"] = STEPS
        begin(run, *arguments, **options)

    def weighted_advance(run: Run, *arguments: Any) -> None:
        with counting.weighted(planned[id(run)] / STEPS):
            apply(run, *arguments)

    def plain_record(run: Run) -> None:
        with counting.weighted(1):
            record(run)

    def short_fit(*arguments: Any, steps: int, **options: Any) -> Any:
        with counting.weighted(steps / min(steps, STEPS)):
            return fit(*arguments, steps=min(steps, STEPS), **options)

    def random_scores(classifier: sentiment.Classifier, texts: list[str]) -> list[float]:
        longest = sorted(texts, key=len)[-sentiment.GPU_BATCH_SIZE :]
        with counting.weighted(counting.weight * len(texts) / len(longest)):
            classify(classifier, longest)
        return [random.random() for _ in texts]

    def first_chunk(compute: Any, body: Body, pool: Pool, responses: Tensor) -> Tensor:
        size = scoring.chunk_size(body, pool)
        if len(responses) <= size or scoring.keeps_trunk(body, pool):
            return in_chunks(compute, body, pool, responses)
        with counting.weighted(counting.weight * len(responses) / size):
            result = compute(responses[:size])
        if result.requires_grad:
            raise NotImplementedError("Each chunk's graph would stay, so none may be left out.")
        like = torch.arange(len(responses)) % size
        if not pool.lengths[responses].all():  # they are being written
            for written in (pool.tokens, pool.lengths):
                written[responses] = written[responses[like]]
        return result[like]

    for owner, name, replacement in (
        (Run, "__init__", short_begin),
        (Run, "_advance", weighted_advance),
        (Run, "_record", plain_record),
        (training, "fit_reward_model", short_fit),
        (sentiment.Classifier, "__call__", random_scores),
        (scoring, "in_chunks", first_chunk),
    ):
        stack.enter_context(patch.object(owner, name, replacement))


def measure(notebook: Path, budget: str, bfloat16: bool) -> dict[str, Any]:
    shell, counting, cells = InteractiveShell.instance(), Counting(), []
    shell.ast_transformers.append(WithoutAsserts())
    random.seed(0)
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())  # for the made-up scores
        settings = {"COURSE_BUDGET": budget, "COURSE_DEVICE": "cpu", "COURSE_PLAIN": "1"}
        stack.enter_context(patch.dict(os.environ, settings, COURSE_CACHE=cache))
        stack.enter_context(patch.object(padding, "UNPADDED", ()))
        stack.enter_context(patch.object(gpt2, "has_bfloat16", lambda _: bfloat16))
        stack.enter_context(contextlib.chdir(notebook.parent))
        cut_short(stack, counting)
        stack.enter_context(counting)
        for cell in nbformat.read(notebook, as_version=4).cells:
            if cell.cell_type == "code":
                counting.live.peak.bytes = counting.live.bytes
                with contextlib.redirect_stdout(io.StringIO()):
                    shell.run_cell(cell.source, store_history=True).raise_error()
                peak, held = counting.live.peak.gib, counting.live.bytes / 2**30
                cells.append({"cell": cell.id, "peak_gib": peak, "held_gib": held})
                start = cell.source.splitlines()[0][:60]
                print(f"{peak:5.2f} GiB at most, {held:5.2f} after: {start}", file=sys.stderr)
    peak_gib = max(cell["peak_gib"] for cell in cells)
    return {"peak_gib": peak_gib, "petaflop": counting.operations / 1e15, "cells": cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", nargs="?", type=Path, default=CHAPTER_12)
    parser.add_argument("--budget", default="gpu", choices=("quick", "laptop", "gpu"))
    parser.add_argument("--bfloat16", action="store_true", help="as on a card that has it")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    found = measure(arguments.notebook.resolve(), arguments.budget, arguments.bfloat16)
    summary = f"{found['peak_gib']:.2f} GiB at most; {found['petaflop']:.3f} PFLOP of products."
    print(json.dumps(found) if arguments.json else summary)


if __name__ == "__main__":
    main()
