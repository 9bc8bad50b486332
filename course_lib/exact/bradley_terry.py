"""The rewards that fit a fixed set of pairs best, sampling noise included."""

import numpy as np
import torch

from course_lib.core import Comparisons, CountedWorld
from course_lib.core.shapes import Flat, Floats, Ints
from course_lib.exact.prediction import NoOptimum


def fitted_scores(data: Comparisons, world: CountedWorld) -> tuple[Flat, float]:
    """The Bradley–Terry scores that fit the pairs best, and their last change while iterating."""
    listed = world.enumeration
    possible = listed.flat_logp(world.reference).isfinite().numpy()
    scores, change = np.zeros(possible.shape), 0.0
    rows_of: dict[str, list[int]] = {prompt: [] for prompt in world.prompts}
    for number, prompt in enumerate(data.chosen.prompts):
        rows_of.setdefault(prompt, []).append(number)
    for prompt, texts, row in zip(world.prompts, listed.responses, listed.rows, strict=True):
        columns = np.flatnonzero(possible[row])
        winners, losers = (
            world.locate(side.take_prompts(rows_of[prompt])).flatten().numpy()
            for side in (data.chosen, data.rejected)
        )
        if not np.isin(winners, columns).all() or not np.isin(losers, columns).all():
            raise NoOptimum(f"A pair for {prompt!r} holds a response that the reference rules out.")
        pairs = columns.searchsorted(winners) * len(columns) + columns.searchsorted(losers)
        pairs, counts = np.unique(pairs[winners != losers], return_counts=True)
        winners, losers = np.divmod(pairs, len(columns))
        names = [texts[column] for column in columns]
        _require_optimum(prompt, names, winners, losers)
        if len(columns) > 1:
            scores[row][columns], moved = _fit(winners, losers, counts)
            change = max(change, moved)
    return torch.from_numpy(scores), change


def _require_optimum(prompt: str, names: list[str], winners: Ints, losers: Ints) -> None:
    """A unique optimum exists if a chain of wins leads from each response to every other."""
    wins, losses = (np.bincount(side, minlength=len(names)) for side in (winners, losers))
    for lacks, other, fate in ((losses, wins, "won"), (wins, losses, "lost")):
        for i in np.flatnonzero((lacks == 0) & (other > 0)):
            raise NoOptimum(
                f"No finite optimum exists: for {prompt!r}, {names[i]!r} only ever {fate}, so "
                "moving its logit further always lowers the loss."
            )
    beaten = _reached(winners, losers, len(names))
    beating = _reached(losers, winners, len(names))
    if (beaten != beating).any():
        raise NoOptimum(
            f"No finite optimum exists: for {prompt!r}, some responses never beat the rest."
        )
    for i in np.flatnonzero(~beaten):
        raise NoOptimum(
            f"No single optimum exists: for {prompt!r}, no chain of pairs links {names[i]!r} to "
            f"{names[0]!r}, so the data leaves their ratio open."
        )


def _reached(sources: Ints, targets: Ints, count: int) -> np.ndarray:
    reached, size = np.arange(count) == 0, 0
    while reached.sum() > size:
        size = reached.sum()
        reached[targets[reached[sources]]] = True
    return reached


def _fit(winners: Ints, losers: Ints, counts: Ints) -> tuple[Floats, float]:
    """Balance each response's upset wins against its upset losses, half a step at a time."""
    scores = np.zeros(winners.max() + 1)
    for _ in range(5000):
        upsets = counts / (1 + np.exp(scores[winners] - scores[losers]))
        move = np.log(np.bincount(winners, upsets) / np.bincount(losers, upsets)) / 2
        scores += move
        if np.abs(move).max() < 1e-11:
            break
    return scores, float(np.abs(move).max())
