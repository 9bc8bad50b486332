"""The one training loop, and the record of a run."""

from course_lib.training.checkpoint import Checkpoint
from course_lib.training.reward_model import fit_reward_model
from course_lib.training.run import Run

__all__ = ["Checkpoint", "Run", "fit_reward_model"]
