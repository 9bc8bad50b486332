"""The errors that the course raises on purpose. Each message names its cause."""

import contextlib
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

__all__ = ["CourseError", "InputError", "ModelUnavailable", "Notice", "TrainingError"]
LONGEST_MESSAGE = 600  # characters of an error that is not ours


class CourseError(Exception):
    """Base of the errors below."""

    @property
    def _render_traceback_(self) -> Callable[[], list[str]]:
        """IPython shows this in place of a traceback. An error in a user's code keeps its own."""
        if self.__cause__ is not None and _users_frames(self.__cause__):
            raise AttributeError("_render_traceback_")
        where = [f"At line {f.lineno}: {f.line}" for f in _users_frames(self)[-1:] if f.line]
        return lambda: [f"{type(self).__name__}: {self}", *where]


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


def show_as(interrupt: BaseException, line: str) -> None:
    """IPython will show this line in place of the traceback."""
    vars(interrupt)["_render_traceback_"] = lambda: [line]


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def summarised(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:LONGEST_MESSAGE]}"


def described(error: BaseException) -> str:
    """An error in a user's code, with the last line on the way to it that is not a library's."""
    frames = _users_frames(error)
    where = (
        f", at line {frames[-1].lineno} ({frames[-1].line or frames[-1].name})" if frames else ""
    )
    return f"{type(error).__name__}{where}: {str(error)[:LONGEST_MESSAGE]}"


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """An error that passed through a user's code becomes an InputError that names the line."""
    try:
        yield
    except (CourseError, OSError):
        raise
    except Exception as error:
        if not _users_frames(error):
            raise
        raise InputError(f"{culprit} raised {described(error)}") from error


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not {"course_lib", "site-packages", "dist-packages"} & set(Path(frame.filename).parts)
        and not frame.filename.startswith(("<frozen", sysconfig.get_path("stdlib")))
    ]
