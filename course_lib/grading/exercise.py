"""What an exercise is made of, and what grading one gives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from course_lib.core import Route, World

Function = Callable[..., Any]
Inputs = dict[str, Any]
Status = Literal["pass", "fail", "todo", "error"]


@dataclass(frozen=True)
class Result:
    function: str
    status: Status
    message: str
    mistake: str | None = None


@dataclass(frozen=True)
class Mistake:
    """A wrong answer that we know, recognised by behaving like `version`.

    Rounding and overflow depend on how a formula is spelled. A `numerical` mistake is therefore
    recognised by failing only where `version` fails, whatever it returns there.
    """

    name: str
    why: str
    version: Function
    numerical: bool = False


@dataclass(frozen=True)
class Plug:
    """How an answer becomes part of a route. `rate` is a share of the world's learning rate.

    `start_beta` is a multiple of β to start from, for a route that has to find β itself.
    """

    route: Callable[[Function, World, float], Route]
    rate: float = 1.0
    start_beta: float = 1.0


@dataclass(frozen=True)
class Probe:
    """For an exercise with many right answers: what they must all have in common.

    `of(answer)` is the function that is compared on the cases, and `says` describes it.
    """

    of: Callable[[Function], Function]
    says: str


@dataclass(frozen=True)
class Exercise:
    """`cases` yields the arguments, in order. An exercise with none asks for a number.

    `gradient` names the arguments whose gradients must be right too, even if that is none at all.
    `planted` is the faulty code that a bug hunt starts from. `graded_by` replaces the comparison
    with the solution.
    """

    name: str
    solution: Function
    hints: Sequence[str]
    mistakes: Sequence[Mistake]
    cases: Callable[[], Iterable[Inputs]] = lambda: [{}]
    gradient: Sequence[str] = ()
    planted: Function | None = None
    tolerance: float = 1e-3
    plug: Plug | None = None
    probe: Probe | None = None
    graded_by: Callable[[Function], Result] | None = None
