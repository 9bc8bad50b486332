"""The layouts in which preference pairs are kept. Each gives a prompt and two responses."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from course_lib.data import context
from course_lib.data.chat import Messages, Render, is_empty, text_of, text_or_messages
from course_lib.data.context import user_said
from course_lib.data.prompt_boundary import may_be_code, shared_start, spaced
from course_lib.data.report import MAYBE_CODE, Skip
from course_lib.errors import InputError

Row = Mapping[str, Any]
Side = str | Messages
_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "false", ""), False)
_SCORES = (
    ("score_chosen", "score_rejected"),
    ("chosen_score", "rejected_score"),
    ("chosen_rating", "rejected_rating"),
)
_VOTES = ("winner_model_a", "winner_model_b", "winner_tie")
_PROMPTS = ("prompt", "conversations", "question")
_ARENA = ("prompt", "response_a", "response_b")
_OPENAI = ("input", "preferred_output", "non_preferred_output")


@dataclass
class Sides:
    """`prompt` is None if it is still part of both responses."""

    prompt: Side | None
    chosen: Side
    rejected: Side
    cut: list[str] = field(default_factory=list)
    noted: list[str] = field(default_factory=list)
    used: tuple[str, ...] = ()  # the columns that the prompt was made of


def _trl(row: Row) -> Sides:
    chosen, rejected = (text_or_messages(name, row[name]) for name in ("chosen", "rejected"))
    name = next((name for name in _PROMPTS if name in row), None)
    sides = Sides(text_or_messages(name, row[name]) if name else None, chosen, rejected)
    sides.used = (name or "",)
    if name is None and row.get("messages"):
        # Some data sets keep a copy of the whole chosen conversation under this name.
        messages = text_or_messages("messages", row["messages"])
        is_a_reply = isinstance(chosen, list) and len(chosen) == 1
        if isinstance(messages, list) and (is_a_reply or messages[-1]["role"] != "assistant"):
            sides.prompt = messages
    for names in _SCORES:
        if any(row.get(name) in (None, "") for name in names):
            continue
        lead = _score(row, names[0]) - _score(row, names[1])
        if lead == 0:
            raise Skip("a tie: the two scores are equal")
        if lead < 0:
            sides.noted.append("the rejected response has the higher score")
    if "response_a" in row and str(sides.chosen).lower().rpartition("_")[2] in ("a", "b"):
        raise InputError("'chosen' names a response. It must hold the response's own text.")
    return sides


def _score(row: Row, name: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(score := float(str(row[name]).replace(",", "."))):
            return score
    raise InputError(f"{name!r} is {row[name]!r}, not a finite number.")


def _openai(row: Row) -> Sides:
    prompt, chosen, rejected = (text_or_messages(name, row[name]) for name in _OPENAI)
    return Sides(prompt, chosen, rejected, used=("input",))


def _alpaca(row: Row) -> Sides:
    parts = (text_of(name, row.get(name)).strip() for name in ("instruction", "input"))
    request = "\n".join(filter(None, parts))
    sides = _trl({**row, "prompt": user_said(request) if request else ""})
    sides.used = ("instruction", "input")
    return sides


def _arena(row: Row) -> Sides:
    flags = [_FLAGS.get(text_of(name, row.get(name)).strip().lower()) for name in _VOTES]
    if None in flags or flags.count(True) > 1 or (True not in flags and "winner_tie" in row):
        raise InputError(f"exactly one of {', '.join(_VOTES)} must be 1, and the others 0.")
    if not any(flags[:2]):
        raise Skip("a tie")
    cells = [row[name] for name in _ARENA]
    listed = list(map(context.listed, cells))
    # A response alone may happen to be a list, such as [1, 2].
    turns = listed if isinstance(listed[0], list) else [[cell] for cell in cells]
    if not all(isinstance(cell, list) for cell in turns):
        raise InputError("the prompt is a list of turns, but a response is not a valid JSON list.")
    prompt, first, second = (text_of("a turn", cell[0] if cell else "") for cell in turns)
    sides = Sides(user_said(prompt.strip()), *((first, second) if flags[0] else (second, first)))
    if len(turns[0]) > 1:
        sides.cut.append("only the first turn is used, since the conversations then differ")
    return sides


@dataclass(frozen=True)
class Layout:
    name: str
    signs: tuple[str, ...]  # any of these fields marks a row as this layout's
    needs: tuple[str, ...]
    sides: Callable[[Row], Sides]


LAYOUTS = (
    Layout("Chatbot Arena", _ARENA[1:], (*_ARENA, *_VOTES[:2]), _arena),
    Layout("OpenAI", _OPENAI[1:], _OPENAI, _openai),
    Layout("prompt, chosen and rejected", _PROMPTS, ("chosen", "rejected"), _trl),
    Layout("alpaca", ("instruction", "input"), ("chosen", "rejected"), _alpaca),
    Layout("messages, chosen and rejected", ("messages",), ("chosen", "rejected"), _trl),
    Layout("chosen and rejected, with the prompt inside", (), ("chosen", "rejected"), _trl),
)
FIELDS = {name for layout in LAYOUTS for name in layout.signs + layout.needs}
FIELDS |= {*context.FIELDS, *_VOTES, *(name for names in _SCORES for name in names)}
RESPONSES = {"chosen", "rejected", *_ARENA[1:], *_OPENAI[1:]}


class MissingColumn(InputError):
    """A row has the signs of a layout, but not all of its columns."""


def layout_of(row: Any) -> Layout:
    if not isinstance(row, dict):
        raise InputError(
            f"holds a {type(row).__name__}, where an object with a pair's fields is needed."
        )
    is_trl = "chosen" in row and "rejected" in row
    candidates = LAYOUTS[2:] if is_trl else LAYOUTS
    layout = next((found for found in candidates if row.keys() & found.signs), LAYOUTS[-1])
    for name in layout.needs:
        if name not in row:
            raise MissingColumn(
                f"the column {name!r} is missing. This layout needs {', '.join(layout.needs)}."
            )
    return layout


def texts_of(
    sides: Sides, earlier: Messages, render: Render, as_written: bool
) -> tuple[str, str, str]:
    """The prompt and the two responses, each of which follows it as it stands."""
    prompt, chosen, rejected = sides.prompt, sides.chosen, sides.rejected
    if is_empty(chosen) or is_empty(rejected):
        raise Skip("a response is empty")
    if chosen == rejected:
        raise Skip("the two responses are the same")
    if isinstance(chosen, list) and isinstance(rejected, list):
        prompt, chosen, rejected = _last_turns(prompt, chosen, rejected)
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise InputError("one response is text, and the other a list of messages.")
    if prompt is None:
        if earlier:
            sides.cut.append("the system message or the history cannot be put inside its texts")
        start = shared_start(chosen, rejected)
        return start, chosen[len(start) :], rejected[len(start) :]
    if all(map(is_empty, [prompt] if isinstance(prompt, str) else [m["content"] for m in prompt])):
        raise Skip("the prompt is empty")
    prompt = context.after(earlier, prompt)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":  # the responses continue it
        start = render(prompt[:-1])
        return start + spaced(start, prompt[-1]["content"]), chosen, rejected
    if isinstance(prompt, list):
        prompt = render(prompt)
    if as_written:
        return prompt, chosen, rejected
    start = prompt.rstrip(" ")
    if all(side.startswith(f"{start} ") for side in (chosen, rejected)):
        chosen, rejected = chosen[len(start) :], rejected[len(start) :]
        sides.noted.append("both responses repeated the prompt, which was taken off")
    if start == prompt and may_be_code(start, chosen) and may_be_code(start, rejected):
        sides.noted.append(MAYBE_CODE)
    return start, spaced(start, chosen), spaced(start, rejected)


def _last_turns(prompt: Side | None, chosen: Messages, rejected: Messages) -> tuple[Side, str, str]:
    if chosen[:-1] != rejected[:-1]:
        raise Skip("the two conversations differ before their last message")
    if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
        raise Skip("a conversation does not end with the assistant")
    earlier = chosen[:-1]
    given = user_said(prompt) if isinstance(prompt, str) else prompt or []
    repeats_it = earlier and (isinstance(prompt, str) or earlier[: len(given)] == given)
    whole_prompt = earlier if repeats_it else given + earlier
    return whole_prompt, chosen[-1]["content"], rejected[-1]["content"]
