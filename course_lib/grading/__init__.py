"""Feedback on the exercises."""

from course_lib.grading.in_notebook import check, hint, train_with

__all__ = ["check", "hint", "train_with"]
