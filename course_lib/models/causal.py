"""Loading a causal language model, and choosing the `Network` that runs it."""

from pathlib import Path
from typing import Any

import torch

from course_lib.errors import InputError
from course_lib.hardware.devices import CPU, choose_device
from course_lib.models import pretrained
from course_lib.models.general import GeneralNetwork, unmasked
from course_lib.models.gpt2.body import is_standard_gpt2
from course_lib.models.gpt2.network import FastGPT2
from course_lib.models.network import Network, TrainedBlocks


def load_causal(name: str | Path) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    model, tokenizer = pretrained.load(str(name), "AutoModelForCausalLM")
    # transformers will put a language model's head on an encoder, which then reads ahead.
    first, second = model(**unmasked(torch.tensor([[0, 1], [0, 2]], device=CPU))).logits[:, 0]
    if first.isnan().any():
        raise InputError(f"{name}: gives NaN for a text. Its weights may be damaged.")
    if not torch.allclose(first, second, atol=1e-3):
        raise InputError(f"{name}: is not a causal language model, since it looks at later tokens.")
    return model, tokenizer


def new_network(
    model: Any, trained_blocks: TrainedBlocks, *, longest_word: int = 1, mixed: bool = False
) -> Network:
    """The fastest that can run it. `longest_word` is in tokens, for `on_prefixes`.

    `mixed` allows mixed precision, where the network has it.
    """
    if longest_word == 1 and is_standard_gpt2(model.config):
        return FastGPT2(model, trained_blocks, choose_device(), mixed)
    return GeneralNetwork(model, trained_blocks, choose_device())
