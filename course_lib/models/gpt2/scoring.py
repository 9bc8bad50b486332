"""GPT-2's forward pass over responses whose tokens are known."""

from collections.abc import Callable

import torch
from torch import Tensor

from course_lib.hardware.devices import CPU
from course_lib.hardware.free_memory import while_there_is_room
from course_lib.hardware.padding import padded, pads, rounded_up
from course_lib.models.batch import ByToken, Pool, Responses
from course_lib.models.gpt2.body import Body
from course_lib.models.gpt2.layout import Layout
from course_lib.models.kernels import Tape
from course_lib.models.network import Hidden

PLACES_AT_ONCE = 4096
MOST_TRUNK_NUMBERS = 2**26  # 256 MiB; a larger pool's trunk is computed at each use


def in_chunks(
    compute: Callable[[Responses], Tensor], body: Body, pool: Pool, responses: Responses
) -> Tensor:
    chunks = while_there_is_room(responses.split(chunk_size(body, pool)), body.device)
    return torch.cat([compute(chunk) for chunk in chunks])


def in_padded_chunks(
    compute: Callable[[Responses], Tensor], body: Body, pool: Pool, responses: Responses
) -> Tensor:
    """For a `compute` that changes nothing, and so may be given a response twice as padding."""
    return in_chunks(
        lambda chunk: compute(padded(chunk, body.device))[: len(chunk)], body, pool, responses
    )


def chunk_size(body: Body, pool: Pool) -> int:
    size = max(1, PLACES_AT_ONCE // (pool.tokens.shape[1] + max(map(len, pool.prompt_ids))))
    return 1 << (size.bit_length() - 1) if pads(body.device) else size


def keeps_trunk(body: Body, pool: Pool) -> bool:
    return body.has_trunk and pool.tokens.numel() * body.width <= MOST_TRUNK_NUMBERS


class ForwardPass:
    """The last hidden state after each prompt, and then after each response token.

    Unless `whole`, a response's last token is left out, since nothing is predicted from it. Then
    `hidden[rows[i]]` is the state from which token `step[i]` of response `line[i]` was drawn.
    On a GPU, the rows go on into the padding after a response's end.
    """

    def __init__(
        self, body: Body, pool: Pool, responses: Responses, whole: bool, tape: Tape | None = None
    ) -> None:
        prompts, owners, layout = _lay_out(body, pool, responses, whole)
        if keeps_trunk(body, pool):
            states = _cached_trunk(body, pool, responses)[layout.line, layout.step]
            inputs = torch.cat([*(pool.prompt_states[p, body.is_mixed] for p in prompts), states])
        else:
            inputs = body.trunk(layout.ids, layout.positions, layout.attend)
        hidden = body.top(inputs, layout.attend, tape)
        self.hidden: Hidden = torch.cat(
            [hidden[layout.prompt_ends], hidden[layout.prompt_places :]]
        )

        def count(size: int) -> Tensor:
            return torch.arange(size, device=body.device)

        self.rows = torch.cat([owners.to(body.device), len(prompts) + count(len(layout.line))])
        self.line = torch.cat([count(len(responses)), layout.line])
        self.step = torch.cat([torch.zeros_like(count(len(responses))), layout.step + 1])
        steps = torch.arange(pool.tokens.shape[1] + whole, device=CPU)
        self._is_real = steps < pool.lengths[responses, None] + whole

    def by_token(self, values: Tensor) -> ByToken:
        """One value for each of `rows` as a rectangle, with 0 as padding, on the CPU in float64."""
        placed = values.new_zeros(self._is_real.shape).index_put((self.line, self.step), values)
        return placed.cpu().double().where(self._is_real, 0.0)


def _lay_out(
    body: Body, pool: Pool, responses: Responses, whole: bool
) -> tuple[list[int], Tensor, Layout]:
    prompts, owners = pool.owners[responses].unique(return_inverse=True)
    ids = [pool.prompt_ids[prompt] for prompt in prompts.tolist()]
    lengths = pool.lengths[responses]
    if pads(body.device):
        longest = min(rounded_up(int(lengths.max()), body.device), pool.tokens.shape[1])
        lengths = torch.full_like(lengths, longest)
    counts = lengths if whole else lengths - 1
    layout = Layout(ids, owners, pool.tokens[responses], counts, body.device)
    return prompts.tolist(), owners, layout


@torch.no_grad()
def _cached_trunk(body: Body, pool: Pool, responses: Responses) -> Tensor:
    cache = pool.cache("trunk", body.is_mixed)
    missing = padded(cache.missing(responses), body.device)
    if len(missing):
        prompts, _, layout = _lay_out(body, pool, missing, whole=True)
        hidden = body.trunk(layout.ids, layout.positions, layout.attend)
        cache_prompts(body, pool, prompts, hidden)
        states = hidden.new_zeros((len(missing), pool.tokens.shape[1], hidden.shape[1]))
        states[layout.line, layout.step] = hidden[layout.prompt_places :]
        cache.store(missing, states)
    return cache.fetch(responses)


def cache_prompts(body: Body, pool: Pool, prompts: list[int], hidden: Hidden) -> None:
    for prompt in prompts:
        size = len(pool.prompt_ids[prompt])
        pool.prompt_states.setdefault((prompt, body.is_mixed), hidden[:size].clone())
        hidden = hidden[size:]
