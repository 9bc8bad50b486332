"""Learning a reward from comparisons."""

import torch

from course_lib.core import Batch, Comparisons, Reward, World
from course_lib.core.problem import LearnedReward
from course_lib.core.randomness import seeded
from course_lib.core.settings import check_count, check_positive
from course_lib.core.shapes import PerSample
from course_lib.errors import TrainingError
from course_lib.hardware.kernel import explain_interrupt
from course_lib.hardware.memory import explaining_memory
from course_lib.maths import preference_loss
from course_lib.training.interrupts import deferred_interrupt
from course_lib.training.optimiser import CosineAdam

MOST_PAIRS = 1024  # for each prompt in one step; a smaller data set is used whole


@explaining_memory("batch_size, or the world's trained_blocks")
def fit_reward_model(
    world: World,
    comparisons: Comparisons,
    *,
    steps: int = 200,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Reward:
    """The world's kind of reward model, fitted by Bradley–Terry. Use it by `world.with_reward`.

    A step uses `batch_size` pairs for each prompt: unless given, up to 1,024 in a counted world,
    and the world's group on free text.
    """
    if batch_size is None:
        batch_size = MOST_PAIRS if world.is_counted else world.defaults.group
    check_count("batch_size", batch_size)
    rate = world.defaults.learning_rate if learning_rate is None else learning_rate
    model, pairs = world.new_reward_model(), comparisons.population
    total = comparisons.chosen.group * len(comparisons.chosen.prompts)
    check_count("steps", steps)
    optimiser = CosineAdam(model.parameters(), check_positive("learning_rate", rate), steps)

    @torch.no_grad()
    def score(batch: Batch) -> PerSample:
        return model(batch)

    def descend(step: int) -> None:
        some = comparisons if pairs <= batch_size else comparisons.draw(batch_size)
        misfit = preference_loss(model(some.chosen), model(some.rejected)).mean()
        if not misfit.isfinite():
            raise TrainingError(
                f"The reward model's loss is {misfit.item()} at step {step + 1}. Lower the "
                "learning rate."
            )
        optimiser.descend(optimiser.gradients(misfit + model.penalty() / total), step)

    reward, done = LearnedReward(score, model=model), 0
    try:
        with seeded(seed), torch.enable_grad(), deferred_interrupt() as interrupted:
            while done < steps and not interrupted:
                descend(done)
                done += 1
        if interrupted:
            raise KeyboardInterrupt
    except KeyboardInterrupt as interrupt:
        message = (
            f"Interrupted after {done:,} of {steps:,} steps. The reward model so far is kept in "
            "`{name}`."
        )
        explain_interrupt(interrupt, message, reward, "interrupted_reward")
        raise
    return reward
