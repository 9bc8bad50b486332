"""What `course train` gains on the example tasks, and whether the ranking of the choices changes.

python -m benchmarks.chat_gains [--task TASK] [--seed N]

The forced choice is chapter 16's: each choice is scored as the continuation of an opening.
"""

import argparse
import itertools
import tempfile

import torch

from course_lib.core import Policy, World
from course_lib.data import read_dataset
from course_lib.models.pretrained import CHAT_MODEL
from course_lib.tuning import train
from examples.verifiable.tasks import TASKS, Row, is_right, split


def opening(task: str, row: Row) -> str:
    if task == "lookup":
        return f"{row['prompt'].split()[-2]} lives in"
    return "The largest number is" if task == "largest" else "The answer is"


@torch.no_grad()
def right_one_first(policy: Policy, world: World, task: str, rows: list[Row]) -> float:
    texts = [
        [f"{opening(task, row)} {choice}" for choice in (row["answer"], *row["wrong"].split())]
        for row in rows
    ]
    batch = world.encode(read_dataset(rows), texts)
    before_the_end = batch.mask.cumsum(-1) < batch.mask.sum(-1, keepdim=True)
    score = (policy.logp(batch) * before_the_end).sum(-1)
    return (score.argmax(-1) == 0).double().mean().item()


def measure(task: str, seed: int) -> str:
    prompts, held_out = split(task)
    with tempfile.TemporaryDirectory() as folder:
        result = train(
            folder,
            model=CHAT_MODEL,
            prompts=prompts,
            held_out=held_out,
            reward=is_right,
            eval_prompts=40,
            seed=seed,
            progress=False,
        )
    was, now = (samples.rewards.mean() for samples in (result.before, result.after))
    old, new = (
        right_one_first(policy, result.world, task, held_out)
        for policy in (result.world.reference, result.policy)
    )
    return f"pass@1 {was:.3f} → {now:.3f}, right one first {old:.2f} → {new:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", action="append", choices=TASKS, help="(default: all)")
    parser.add_argument("--seed", action="append", type=int, help="(default: 0, 1 and 2)")
    arguments = parser.parse_args()
    for task, seed in itertools.product(arguments.task or TASKS, arguments.seed or range(3)):
        print(f"{task}, seed {seed}: {measure(task, seed)}", flush=True)


if __name__ == "__main__":
    main()
