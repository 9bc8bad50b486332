"""A user's function of two texts, as a reward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from course_lib.core import Batch, Reward, World, require_counted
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
    counted = require_counted(world)
    listed = counted.enumeration
    rewards = torch.cat(list(map(scores, world.prompts, listed.responses)))
    place = dict(zip(world.prompts, listed.rows, strict=True))

    def look_up(batch: Batch) -> Tensor:
        spans = [[place[prompt].start, place[prompt].stop] for prompt in batch.prompts]
        start, stop = torch.tensor(spans, device=CPU).chunk(2, dim=-1)
        index = start + counted.locate(batch)
        return rewards.take(index.minimum(stop - 1)).where(index < stop, 0.0)  # a blank earns 0

    possible = listed.flat_logp(world.reference).isfinite()
    return Reward(look_up, rewards[possible].max().item(), is_pointwise=True)
