"""Causal attention. Tokens lie in one flat list of places, with no padding between them."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Projected = Float[Tensor, "place 3 head feature"]  # queries, keys and values
Attended = Float[Tensor, "place head feature"]
Attend = Callable[[int, Projected], Attended]  # the int is the block's depth


def by_mask(visible: Bool[Tensor, "place place"]) -> Attend:
    def attend(_: int, projected: Projected) -> Attended:
        query, key, value = projected.permute(1, 2, 0, 3)[:, None]
        return scaled_dot_product_attention(query, key, value, visible)[0].transpose(0, 1)

    return attend


def along_lines(lines: Int[Tensor, "line position"], homes: Int[Tensor, " place"]) -> Attend:
    """Each row of `lines` lists one text's places. Whatever follows its end is never looked at.

    A prompt's places are on many lines; `homes` says where in the flattened `lines` to read each.
    """

    def attend(_: int, projected: Projected) -> Attended:
        spread = projected.index_select(0, lines.flatten()).unflatten(0, lines.shape)
        query, key, value = spread.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, homes)

    return attend


class KeyValueCache:
    """Every earlier token's keys and values, while responses are sampled a token at a time."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._kept: dict[int, Float[Tensor, "2 line head position feature"]] = {}

    def filling(self, attend: Attend, lines: Int[Tensor, "line position"]) -> Attend:
        """`attend`, which also starts each line off with the places in its row of `lines`."""

        def fill(depth: int, projected: Projected) -> Attended:
            pairs = projected[:, 1:][lines].permute(2, 0, 3, 1, 4)
            self._kept[depth] = torch.nn.functional.pad(
                pairs, (0, 0, 0, self._length - lines.shape[1])
            )
            return attend(depth, projected)

        return fill

    def extending(self, lines: Tensor, positions: Tensor, reach: int) -> Attend:
        """One more token on each of `lines`, at `positions`, which are all below `reach`."""
        reach = min(reach, self._length)
        visible = (torch.arange(reach, device=lines.device) <= positions[:, None])[:, None, None]

        def extend(depth: int, projected: Projected) -> Attended:
            kept = self._kept[depth]
            kept[:, lines, :, positions] = projected[:, 1:]
            kept = kept[:, :, :, :reach]
            key, value = kept if len(lines) == kept.shape[1] else kept[:, lines]
            query = projected[:, 0, :, None]
            return scaled_dot_product_attention(query, key, value, visible)[:, :, 0]

        return extend
