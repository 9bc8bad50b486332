"""The toy as a real language model, so that another library's trainer can be measured exactly."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from course_lib.core import World
from course_lib.core.randomness import seeded
from course_lib.core.shapes import PerResponse
from course_lib.files import require_new
from course_lib.tree.prefix_tree import END_TEXT
from course_lib.worlds import pretrained
from course_lib.worlds.general.network import unmasked
from course_lib.worlds.table import Entry, table_world
from course_lib.worlds.toy import MAX_DIGITS, toy_world

VOCABULARY = (END_TEXT, "1", "2", "3", "5", "7", "11", "make")
SIZES = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 32}
PRETRAINING_STEPS, SAMPLES, MOST_TO_ADD = 600, 48, 11


class TinyModel:
    """A GPT-2 with eight tokens, pretrained on the toy's reference, and saved to a new `folder`.

    Nothing holds it to a grammar. `world` lists all that it can write in `max_tokens`, nonsense
    included, with this model as the reference.
    """

    max_tokens = MAX_DIGITS + 1

    def __init__(self, folder: str | Path, *, seed: int = 0) -> None:
        import transformers

        self.folder = str(folder)
        require_new([Path(folder)])
        toy, self._tokenizer = toy_world(), _tokenizer()
        self._prompts = torch.tensor([self._tokenizer.encode(prompt) for prompt in toy.prompts])
        ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
        with seeded(seed), torch.enable_grad(), pretrained.without_progress_bars(transformers):
            model = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(vocab_size=len(VOCABULARY), **SIZES, **ends)
            ).float()
            self._pretrain(model, toy)
            model.save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)
        responses = [
            words
            for n in range(self.max_tokens + 1)
            for words in itertools.product(VOCABULARY[1:], repeat=n)
        ]
        self.world: World = table_world(
            {
                prompt: {
                    words: Entry(p, self.reward(prompt, " ".join(words)))
                    for words, p in zip(responses, row, strict=True)
                }
                for prompt, row in zip(toy.prompts, self.logp(model).exp().tolist(), strict=True)
            }
        )

    @staticmethod
    def reward(prompt: str, response: str) -> float:
        """The toy's: 1 for up to four of the digits 1, 2 and 3 that add up to the number."""
        words = response.split()
        is_toys = len(words) <= MAX_DIGITS and set(words) <= {"1", "2", "3"}
        return float(is_toys and sum(map(int, words)) == int(prompt.split()[-1]))

    @torch.no_grad()
    def logp(self, model: Any) -> PerResponse:
        """Of each of `world`'s responses under a trained copy, for `Target.measure_logp`."""
        was_training, words = model.training, torch.arange(1, len(VOCABULARY))
        model.eval()
        ids, so_far, ended = self._prompts, torch.zeros(len(self._prompts), dtype=torch.float64), []
        for _ in range(self.max_tokens):
            following = (
                model(**unmasked(ids.to(model.device))).logits[:, -1].cpu().double().log_softmax(-1)
            )
            ended.append(so_far + following[:, 0])
            so_far = (so_far[:, None] + following[:, 1:]).flatten()
            ids = torch.cat(
                [ids.repeat_interleave(len(words), 0), words.repeat(len(ids))[:, None]], 1
            )
        model.train(was_training)
        return torch.cat([level.view(len(self._prompts), -1) for level in (*ended, so_far)], 1)

    def _pretrain(self, model: Any, toy: World) -> None:
        """To imitate the toy's reference, with GPT-2's usual dropout.

        A real model knows something of its subject before RL begins. So a spare head also learns
        how much is still to add after each token; without that, tuning takes several times longer.
        """
        listed, ref_logp = toy.enumeration.batch, toy.enumeration.logp(toy.reference).flatten()
        tokens, mask = listed.tokens.flatten(0, 1), listed.mask.flatten(0, 1).float()
        prompts = self._prompts.repeat_interleave(listed.group, 0)
        ids = torch.cat([prompts, tokens[:, :-1]], 1)  # the toy's ids for the digits are ours too
        goals = torch.tensor([int(VOCABULARY[number]) for number in prompts[:, -1]])
        to_add = (goals[:, None] - tokens.cumsum(-1) + tokens).clamp(-1, MOST_TO_ADD) + 1
        head = torch.nn.Linear(SIZES["n_embd"], MOST_TO_ADD + 2, dtype=torch.float32)
        optimiser = torch.optim.AdamW([*model.train().parameters(), *head.parameters()], lr=5e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, PRETRAINING_STEPS)
        for _ in range(PRETRAINING_STEPS):
            likely = torch.multinomial(ref_logp.exp(), SAMPLES, replacement=True)
            rows = torch.cat([likely, torch.randint(len(ids), (SAMPLES,))])
            states = model.transformer(**unmasked(ids[rows])).last_hidden_state[
                :, -self.max_tokens :
            ]
            imitation = cross_entropy(
                model.lm_head(states[:SAMPLES]).mT, tokens[likely], reduction="none"
            )
            arithmetic = cross_entropy(head(states).mT, to_add[rows], reduction="none")
            optimiser.zero_grad()
            ((imitation * mask[likely]).mean() + (arithmetic * mask[rows]).mean()).backward()
            optimiser.step()
            schedule.step()


def _tokenizer() -> Any:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(VOCABULARY)})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=END_TEXT, pad_token=END_TEXT
    )
