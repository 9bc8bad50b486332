"""A causal language model, asked about the token or the state that follows each of some texts."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from course_lib.core.settings import check_count
from course_lib.errors import InputError
from course_lib.hardware.devices import CPU
from course_lib.hardware.free_memory import require_room, while_there_is_room
from course_lib.worlds.network.body import TrainedBlocks

Context = tuple[int, ...]
PLACES_AT_ONCE = 1024  # each has a logit for every token of the vocabulary
CACHE_NAMES = ("cache", "past_key_values")  # by the version of transformers


def unmasked(ids: Tensor) -> dict[str, Tensor]:
    """With no mask at all, transformers warns whenever it sees the pad token."""
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Network:
    """Frozen. `trainable()` copies the last blocks and what follows them, and shares the rest."""

    def __init__(self, model: Any, trained_blocks: TrainedBlocks, device: torch.device) -> None:
        self.model, self.device = model.eval().requires_grad_(False).to(device), device
        self.config, self.trained_blocks = model.config, trained_blocks
        self._top = _top_of(model, trained_blocks)

    @property
    def width(self) -> int:
        return int(self.states([(0,)]).shape[-1])

    def trainable(self) -> "Network":
        frozen = (w for name, w in self.model.named_parameters() if name not in self._top)
        require_room(self.device, sum(self.model.get_parameter(name).nbytes for name in self._top))
        twin = copy.deepcopy(self, {id(shared): shared for shared in (self.config, *frozen)})
        for name, weight in twin.model.named_parameters():
            weight.requires_grad_(name in self._top)
        return twin

    def trained(self) -> Iterator[nn.Parameter]:
        return (weight for weight in self.model.parameters() if weight.requires_grad)

    def logp(self, contexts: Sequence[Context], tokens: Sequence[int]) -> Tensor:
        """Of each token after its context."""
        wanted = torch.tensor(tokens, device=self.device)

        def read(ids: Tensor, line: Tensor, step: Tensor, which: Tensor) -> Tensor:
            logits = self.model(**unmasked(ids), use_cache=False).logits
            return logits[line, step, wanted[which]] - logits.logsumexp(-1)[line, step]

        return self._after(contexts, read).cpu().double()

    def states(self, contexts: Sequence[Context]) -> Tensor:
        def read(ids: Tensor, line: Tensor, step: Tensor, _: Tensor) -> Tensor:
            return self.model.base_model(**unmasked(ids), use_cache=False).last_hidden_state[
                line, step
            ]

        return self._after(contexts, read)

    @torch.no_grad()
    def write(self, prompt: Sequence[int], count: int, most: int, ends: Tensor) -> Tensor:
        """(count, up to `most`) tokens. All rows share the prompt, so nothing is padded."""
        ids, cache = torch.tensor([prompt] * count, device=self.device), dict[str, Any]()
        for _ in range(most):
            given = unmasked(ids) | {"input_ids": ids[:, -1:] if cache else ids}
            output = self.model(**given, **cache, use_cache=True)
            cache = {name: value for name, value in output.items() if name in CACHE_NAMES}
            drawn = torch.multinomial(output.logits[:, -1].cpu().double().softmax(-1), 1)
            ids = torch.cat([ids, drawn.to(self.device)], dim=1)
            if ends[ids[:, len(prompt) :].cpu()].any(-1).all():
                break
        return ids[:, len(prompt) :].cpu()

    def _after(self, contexts: Sequence[Context], read: Callable[..., Tensor]) -> Tensor:
        """A context that begins another is read on the way. Padding on the right needs no mask."""
        lines: list[Context] = []
        line_of: dict[Context, int] = {}
        for context in sorted(set(contexts), reverse=True):
            if not lines or lines[-1][: len(context)] != context:
                lines.append(context)
            line_of[context] = len(lines) - 1
        line, step = torch.tensor([(line_of[c], len(c) - 1) for c in contexts], device=CPU).T
        size, parts, places = max(1, PLACES_AT_ONCE // max(map(len, lines))), [], []
        for first in while_there_is_room(range(0, len(lines), size), self.device):
            ids = pad_sequence(
                [torch.tensor(row, device=CPU) for row in lines[first : first + size]],
                batch_first=True,
            )
            places.append(((line >= first) & (line < first + size)).nonzero()[:, 0])
            given = (ids, line[places[-1]] - first, step[places[-1]], places[-1])
            parts.append(read(*(tensor.to(self.device) for tensor in given)))
        return torch.cat(parts)[torch.cat(places).argsort().to(self.device)]


def _top_of(model: Any, trained_blocks: TrainedBlocks) -> set[str]:
    config = model.config.get_text_config()
    # A multimodal model's other towers have blocks too, and no text ever reaches them.
    parts = (
        [model] if config is model.config else [model.get_decoder(), model.get_output_embeddings()]
    )
    of_text = {id(item) for part in parts for item in (*part.modules(), *part.parameters())}
    names = [name for name, weight in model.named_parameters() if id(weight) in of_text]
    if trained_blocks == "all":
        return set(names)
    depth = getattr(config, "num_hidden_layers", 0)
    stacks = [
        name
        for name, part in model.named_modules()
        if isinstance(part, nn.ModuleList) and len(part) == depth and id(part) in of_text
    ]
    if not stacks:
        raise InputError('This model\'s blocks could not be found. Use trained_blocks="all".')
    first = f"{stacks[0]}.{depth - check_count('trained_blocks', trained_blocks, most=depth)}."
    start = next(i for i, name in enumerate(names) if name.startswith(first))
    # Gemma 4 lists a second table, which is half of its weights, after its blocks.
    tables = [part for part in model.modules() if isinstance(part, nn.Embedding)]
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings = {id(layer.weight) for layer in (*ends, *tables)}
    return {name for name in names[start:] if id(model.get_parameter(name)) not in embeddings}
