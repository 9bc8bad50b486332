"""The columns beside a prompt that change what it means."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from course_lib.data.chat import Messages, text_of, text_or_messages
from course_lib.errors import InputError

SYSTEM = ("system", "system_prompt")
# There is no agreed place for these in a prompt, so one that a layout does not use is reported.
UNPLACED = ("context", "instruction", "input", "question", "tools", "images")
FIELDS = (*SYSTEM, "history", *UNPLACED)


def context_of(row: Mapping[str, Any]) -> Messages:
    """The system message and the earlier turns."""
    texts = (text_of(name, row.get(name)) for name in SYSTEM)
    system = [{"role": "system", "content": text} for text in texts if text.strip()]
    history = listed(row.get("history") or [])
    if isinstance(history, list) and all(_is_exchange(turn) for turn in history):
        history = [
            {"role": role, "content": text}
            for turn in history
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
    with contextlib.suppress(InputError):
        if isinstance(turns := text_or_messages("history", history), list):
            return system + turns
    raise InputError("'history' must be a list of [request, reply] pairs, or of messages.")


def after(context: Messages, prompt: str | Messages) -> str | Messages:
    if not context:
        return prompt
    turns = user_said(prompt) if isinstance(prompt, str) else prompt
    repeated = 0
    while repeated < min(len(context), len(turns) - 1) and turns[repeated] == context[repeated]:
        repeated += 1
    return context + turns[repeated:]


def left_out(row: Mapping[str, Any], prompt: str, used: tuple[str, ...] = ()) -> list[str]:
    """A reason for each filled column that did not reach `prompt`."""
    return [
        f"the column {name!r} is not part of the prompt"
        for name in UNPLACED
        if name not in used
        and (value := row.get(name)) not in (None, "[]", [], {})
        and str(value).strip() not in prompt
    ]


def listed(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(('["', "[[", "[]", "[null", "[ ")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def user_said(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def _is_exchange(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2
