"""Ground truth: π*, exact distances from it, and where each route will settle."""

from course_lib.exact.beta_choice import Bargain, beta_choices, beta_for_kl
from course_lib.exact.estimate import Estimate, EstimatedTarget
from course_lib.exact.prediction import Prediction
from course_lib.exact.target import Frontier, Measurement, Target, frontier
from course_lib.exact.values import prefix_values

__all__ = [
    "Bargain",
    "Estimate",
    "EstimatedTarget",
    "Frontier",
    "Measurement",
    "Prediction",
    "Target",
    "beta_choices",
    "beta_for_kl",
    "frontier",
    "prefix_values",
]
