"""GPT-2 up to its last hidden states, split into a frozen trunk and a top that may be trained."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from course_lib.core.settings import check_count
from course_lib.errors import InputError
from course_lib.hardware.devices import in_full_precision
from course_lib.hardware.free_memory import require_room
from course_lib.models.gpt2.attention import Attend
from course_lib.models.gpt2.vocabulary import embed
from course_lib.models.kernels import Affine, Tape
from course_lib.models.network import Hidden, TrainedBlocks

_AFFINES = {
    "project": "attn.c_attn",
    "merge": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_STANDARD = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def is_standard_gpt2(config: Any) -> bool:
    return all(getattr(config, name, None) == value for name, value in _STANDARD.items())


class Block(nn.Module):
    """It has no dropout, which would make two scorings of one response disagree."""

    project: Affine
    merge: Affine
    up: Affine
    down: Affine

    def __init__(self, original: Any, depth: int) -> None:
        super().__init__()
        self._depth, self._heads = depth, original.attn.num_heads
        self.ln_1, self.ln_2 = copy.deepcopy(original.ln_1), copy.deepcopy(original.ln_2)
        for ours, theirs in _AFFINES.items():
            layer = original.get_submodule(theirs)
            self.add_module(ours, Affine(layer.weight.T, layer.bias))

    def forward(self, hidden: Hidden, attend: Attend, tape: Tape | None = None) -> Hidden:
        projected = self.project(self.ln_1(hidden), tape).unflatten(-1, (3, self._heads, -1))
        hidden = hidden + self.merge(attend(self._depth, projected).flatten(1), tape)
        return hidden + self.down(self.up(self.ln_2(hidden), tape, gelu=True), tape)


class Body(nn.Module):
    """The pretrained weights, frozen. `trainable()` copies the top, and shares the trunk.

    The top is the last `trained_blocks` and the final norm. With "all" there is no trunk, and the
    embeddings, which are also the output layer, are trained too.
    """

    def __init__(
        self, model: Any, trained_blocks: TrainedBlocks, device: torch.device, mixed: bool = False
    ) -> None:
        super().__init__()
        self.config, self.device, self._mixed = model.config, device, mixed
        if not is_standard_gpt2(self.config):
            raise InputError(f"This world needs a standard GPT-2, with {_STANDARD}.")
        original, depth = model.transformer, self.config.n_layer
        self.width: int = self.config.n_embd
        self.trained_blocks, self.has_trunk = trained_blocks, trained_blocks != "all"
        if trained_blocks != "all":
            depth = check_count("trained_blocks", trained_blocks, most=depth)
        blocks = [Block(block, i) for i, block in enumerate(original.h)]
        self.words = nn.Parameter(original.wte.weight.detach().clone())
        self.positions = nn.Parameter(original.wpe.weight.detach().clone())
        self.lower, self.upper = nn.ModuleList(blocks[:-depth]), nn.ModuleList(blocks[-depth:])
        self.norm = copy.deepcopy(original.ln_f)
        self.requires_grad_(False).to(device)

    @property
    def is_mixed(self) -> bool:
        return self._mixed and not in_full_precision()

    def trainable(self) -> Self:
        trunk = [self.words, self.positions, self.lower] if self.has_trunk else []
        copied = self.upper if self.has_trunk else self
        require_room(self.device, sum(weight.nbytes for weight in copied.parameters()))
        twin = copy.deepcopy(self, {id(shared): shared for shared in (self.config, *trunk)})
        for part in (twin.upper, twin.norm) if self.has_trunk else (twin,):
            part.requires_grad_(True)
        return twin

    def pack_trunk(self) -> None:
        """Spend memory on a trunk that is about to be run many times, on few rows."""
        for layer in self.lower.modules():
            if isinstance(layer, Affine):
                layer.pack()

    def trained(self) -> Iterator[nn.Parameter]:
        return (weight for weight in self.parameters() if weight.requires_grad)

    def trunk(self, ids: Tensor, positions: Tensor, attend: Attend) -> Hidden:
        """The top's input. Where there is no trunk, that is the embeddings."""
        hidden = embed(ids, self.words) + self.positions[positions]
        return self._through(self.lower, hidden, attend, None)

    def top(self, hidden: Hidden, attend: Attend, tape: Tape | None = None) -> Hidden:
        return self.norm(self._through(self.upper, hidden, attend, tape))

    def _through(
        self, blocks: nn.ModuleList, hidden: Hidden, attend: Attend, tape: Tape | None
    ) -> Hidden:
        # The output layer stays out of it: GPT-2's logits are near −100, where bfloat16's
        # neighbouring values are half a nat apart.
        mixed = self.is_mixed
        with (
            torch.autocast(self.device.type, torch.bfloat16) if mixed else contextlib.nullcontext()
        ):
            for block in blocks:
                hidden = block(hidden, attend, tape)
        return hidden

    def transformers_state(self) -> dict[str, Tensor]:
        """The weights, under the names and in the shapes of transformers' GPT2Model."""
        state = {"wte.weight": self.words, "wpe.weight": self.positions}
        state |= self.norm.state_dict(prefix="ln_f.")
        for depth, block in enumerate([*self.lower, *self.upper]):
            for name, weight in block.state_dict().items():
                layer, kind = name.split(".")
                state[f"h.{depth}.{_AFFINES.get(layer, layer)}.{kind}"] = weight.t()
        return {name: weight.detach().cpu() for name, weight in state.items()}
