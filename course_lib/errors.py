"""The errors that the course raises on purpose. Each message names its cause."""

import traceback
import warnings
from pathlib import Path

__all__ = ["CourseError", "InputError", "ModelUnavailable", "Notice", "TrainingError"]
LONGEST_MESSAGE = 600  # characters of an error that is not ours


class CourseError(Exception):
    """Base of the errors below."""


class InputError(CourseError, ValueError):
    """A file or a setting cannot be used."""


class ModelUnavailable(CourseError):
    """A pretrained model is neither in the cache nor to be downloaded."""


class TrainingError(CourseError):
    """A run cannot go on."""


class Notice(UserWarning):
    """The work went on, but not quite as asked: a table was rescaled, a bound was guessed."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=4)  # the line that called the library, at best


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def summarised(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:LONGEST_MESSAGE]}"


def described(error: BaseException) -> str:
    """An error in a user's code, with the last line on the way to it that is not a library's."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not {"course_lib", "site-packages"} & set(Path(frame.filename).parts)
        and not frame.filename.startswith("<frozen")
    ]
    where = (
        f", at line {frames[-1].lineno} ({frames[-1].line or frames[-1].name})" if frames else ""
    )
    return f"{type(error).__name__}{where}: {str(error)[:LONGEST_MESSAGE]}"
