"""The vocabulary that worlds, routes and the training loop share."""

from course_lib.core.batch import Batch, Comparisons
from course_lib.core.problem import Critic, Policy, Problem, Reward, RewardModel, TrainablePolicy
from course_lib.core.route import Route, Update
from course_lib.core.world import CountedWorld, Defaults, Enumeration, World, require_counted

__all__ = [
    "Batch",
    "Comparisons",
    "CountedWorld",
    "Critic",
    "Defaults",
    "Enumeration",
    "Policy",
    "Problem",
    "Reward",
    "RewardModel",
    "Route",
    "TrainablePolicy",
    "Update",
    "World",
    "require_counted",
]
