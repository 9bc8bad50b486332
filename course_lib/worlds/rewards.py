"""A user's function of two texts, as a reward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from course_lib.core import Batch, Reward, World
from course_lib.data import checked_score
from course_lib.hardware.devices import CPU

RewardFunction = Callable[[str, str], float]


def text_reward(
    world: World, function: RewardFunction, *, upper_bound: float | None = None
) -> Reward:
    """`function(prompt, response)` as a reward for `world.with_reward`.

    In a counted world it is called once for each response, and its bound is then known.
    """

    def scores(prompt: str, responses: Sequence[str]) -> Tensor:
        values = [checked_score(function, prompt, response, upper_bound) for response in responses]
        return torch.tensor(values, dtype=torch.float64, device=CPU)

    if not world.is_counted:

        def score(batch: Batch) -> Tensor:
            return torch.stack(list(map(scores, batch.prompts, world.decode(batch))))

        score.__wrapped__ = function  # type: ignore[attr-defined]  # a saved run is held to it
        return Reward(score, upper_bound)
    rows = list(map(scores, world.prompts, world.enumeration.responses))
    table, row_of = (
        pad_sequence(rows, batch_first=True),
        {p: i for i, p in enumerate(world.prompts)},
    )

    def look_up(batch: Batch) -> Tensor:
        return table[[row_of[prompt] for prompt in batch.prompts]].gather(-1, world.locate(batch))

    return Reward(look_up, table[world.enumeration.logp(world.reference).isfinite()].max().item())
