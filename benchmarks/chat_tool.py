"""Whether a chat model learns when to call the example's calculator, on free text.

python -m benchmarks.chat_tool [--steps N] [--seed N]
"""

import argparse
import tempfile
from typing import cast

import torch

from course_lib.models.pretrained import CHAT_MODEL
from course_lib.prompt import Prompt
from course_lib.tuning import train
from course_lib.tuning.samples import Samples
from examples.calculator import calculator as example


def shares(samples: Samples, kind: str) -> tuple[float, float]:
    """Of the responses to one kind of product, those that call and those that are right."""
    chosen = torch.tensor([cast(Prompt, p).columns["kind"] == kind for p in samples.prompts])
    charged = torch.tensor([[text.count("calc(") for text in row] for row in samples.responses])
    called = samples.counts["tool_calls"] > 0
    is_right = samples.rewards + example.PRICE * charged > 0.5
    return called[chosen].double().mean().item(), is_right[chosen].double().mean().item()


def measure(steps: int, seed: int) -> str:
    prompts, held_out = example.rows()
    with tempfile.TemporaryDirectory() as folder:
        result = train(
            folder,
            model=CHAT_MODEL,
            prompts=prompts,
            held_out=held_out,
            reward=example.reward,
            tool=f"{example.__file__}:calculator",
            max_turns=1,
            max_tokens=20,
            beta=0.05,
            learning_rate=1e-4,
            prompts_per_step=8,
            steps=steps,
            eval_samples=4,
            seed=seed,
            progress=False,
        )
    said = [f"reward {result.before.rewards.mean():.2f} → {result.after.rewards.mean():.2f}"]
    for kind in ("small", "large"):
        was, now = (shares(samples, kind) for samples in (result.before, result.after))
        said.append(f"{kind}: calls {was[0]:.2f} → {now[0]:.2f}, right {was[1]:.2f} → {now[1]:.2f}")
    return "; ".join(said)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", action="append", type=int, help="(default: 0, 1 and 2)")
    arguments = parser.parse_args()
    for seed in arguments.seed or range(3):
        print(f"Seed {seed}: {measure(arguments.steps, seed)}", flush=True)


if __name__ == "__main__":
    main()
