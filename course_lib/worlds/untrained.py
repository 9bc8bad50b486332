"""Each kind of model world, on networks with random weights, so that nothing is downloaded."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from course_lib.core import Defaults, World
from course_lib.core.randomness import seeded
from course_lib.worlds.free.language import Language
from course_lib.worlds.free.world import FreeWorld
from course_lib.worlds.general.network import Network
from course_lib.worlds.grammar import GrammarWorld
from course_lib.worlds.network.body import Body, TrainedBlocks
from course_lib.worlds.sentiment import Classifier

PROMPTS = ("w1 w2 w3", "w4 w5 w6", "w1 w7 w8 w9", "w10 w11 w12 w13 w3")
STOP_EVERY = 16  # tokens, one of which ends a sentence, so that responses differ in length


class Kind(NamedTuple):
    """With `slots`, the number of words in each, the world is counted."""

    body: type[Body] | type[Network]
    trained_blocks: TrainedBlocks
    group: int
    slots: tuple[int, ...] = ()


KINDS = {
    "counted": Kind(Body, 1, 64, (5, 6, 3, 6)),  # as in chapter 11
    "free, last block": Kind(Body, 1, 8),  # as in chapter 12 at the laptop budget
    "free, all weights": Kind(Body, "all", 32),  # and at the gpu budget
    "counted, any model": Kind(Network, 1, 8, (2, 3)),
    "free, any model": Kind(Network, 1, 4),
}


class Untrained:
    """GPT-2 small and DistilBERT at their real sizes, or tiny ones if `small`."""

    def __init__(self, small: bool) -> None:
        import transformers

        words, width, depth, heads = (320, 32, 2, 2) if small else (50257, 768, 12, 12)
        self._small, self.tokenizer = small, _tokenizer(words)
        sizes = {"vocab_size": words, "hidden_size": width, "num_attention_heads": heads}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        gpt2 = transformers.GPT2Config(
            **sizes, num_hidden_layers=depth, initializer_range=0.1 if small else 0.02
        )
        bert = transformers.DistilBertConfig(
            **sizes,
            num_hidden_layers=depth // 2,
            hidden_dim=4 * width,
            id2label={0: "NEGATIVE", 1: "POSITIVE"},
            label2id={"NEGATIVE": 0, "POSITIVE": 1},
        )
        with seeded(0):
            self.model = transformers.GPT2LMHeadModel(gpt2).eval().requires_grad_(False)
            self._bert = transformers.DistilBertForSequenceClassification(bert)
        self._bert.eval().requires_grad_(False)

    def world(self, kind: Kind, device: torch.device, mixed: bool = False) -> World:
        model = copy.deepcopy(self.model) if kind.body is Network else self.model  # it moves it
        options = {"mixed": True} if mixed else {}
        body = kind.body(model, kind.trained_blocks, device, **options)
        group = 4 if self._small else kind.group
        rate = 3e-5 if kind.trained_blocks == "all" and not self._small else 3e-4
        defaults = Defaults(beta=0.25, steps=4, learning_rate=rate, group=group)
        if kind.slots:
            slots = [[f"w{17 + 16 * i + j}" for j in range(n)] for i, n in enumerate(kind.slots)]
            counted = GrammarWorld(body, self.tokenizer, PROMPTS, slots, _share_even)
            counted.defaults = defaults
            return counted
        classifier = Classifier(device, lambda: (copy.deepcopy(self._bert), self.tokenizer))

        def score(texts: Sequence[str]) -> list[float]:
            return [(a + b) / 2 for a, b in zip(classifier(texts), _share_even(texts), strict=True)]

        language = Language(self.tokenizer, model.config, 4 if self._small else 10, True)
        return FreeWorld(language, body, PROMPTS, score, defaults)

    @torch.no_grad()
    def logp_alone(self, prompt: str, response: Sequence[int]) -> torch.Tensor:
        """Each token's log-probability, from transformers on the CPU, with no batch."""
        ids = torch.tensor([[*self.tokenizer.encode(prompt), *response]])
        logits = self.model(ids, attention_mask=torch.ones_like(ids)).logits[0]
        return logits[-len(response) - 1 : -1].log_softmax(-1)[range(len(response)), response]


def _share_even(texts: Sequence[str]) -> list[float]:
    numbers = ([int(word.strip("w.")) for word in text.split()] for text in texts)
    return [sum(number % 2 == 0 for number in some) / len(some) for some in numbers]


def _tokenizer(size: int) -> Any:
    import tokenizers
    import transformers

    words = {f"w{i}." if i % STOP_EVERY == 0 else f"w{i}": i for i in range(size)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, eos_token="w0.", pad_token="w0."
    )
