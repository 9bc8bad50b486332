"""The toy language: write one to four digits, each 1, 2 or 3, that add up to the prompt's number.

The reference is fitted to a small invented corpus of attempts, many of them wrong.
"""

import itertools
import math
from collections import Counter

from course_lib.core import CountedWorld
from course_lib.data.task_table import Listing
from course_lib.tree.prefix_tree import END_TEXT, Words
from course_lib.worlds.table import table_world

DIGITS = ("1", "2", "3")
MAX_DIGITS = 4
SMOOTHING = 0.5  # added to every count, so that no response is ruled out

# For each number to make: an attempt's digits, and how often it was written.
_ATTEMPTS = {
    3: {"12": 14, "21": 9, "3": 8, "111": 4, "11": 2, "22": 2, "13": 1},
    5: {"23": 8, "32": 5, "122": 3, "221": 2, "22": 7, "33": 5, "123": 4, "222": 3, "13": 3},
    7: {"331": 4, "223": 3, "33": 9, "222": 6, "332": 6, "123": 5, "323": 4, "2222": 3},
    11: {"333": 14, "33": 9, "332": 5, "2222": 5, "223": 4, "123": 3},
}
TOY_PROMPTS = tuple(f"make {number}" for number in _ATTEMPTS)


def toy_corpus() -> dict[str, list[str]]:
    """The attempts at each prompt that the toy's reference is fitted to."""
    return {
        prompt: [" ".join(digits) for digits in Counter(attempts).elements()]
        for prompt, attempts in zip(TOY_PROMPTS, _ATTEMPTS.values(), strict=True)
    }


def toy_world() -> CountedWorld:
    """Four prompts, from easy to hard, with 120 responses each and a reward of 1 or 0."""
    table, responses = {}, up_to(MAX_DIGITS, DIGITS)[1:]
    for number, (prompt, attempts) in zip(_ATTEMPTS, toy_corpus().items(), strict=True):
        counts = Counter(step for attempt in attempts for step in _steps(tuple(attempt.split())))
        table[prompt] = {
            words: Listing(_probability(words, counts), float(sum(map(int, words)) == number))
            for words in responses
        }
    return table_world(table)


def up_to(length: int, words: Words) -> list[Words]:
    """Every sequence of at most that many of the words, from the empty one to the longest."""
    return [some for n in range(length + 1) for some in itertools.product(words, repeat=n)]


def _steps(words: Words) -> list[tuple[Words, str]]:
    return [(words[:i], token) for i, token in enumerate((*words, END_TEXT))]


def _allowed_after(prefix: Words) -> Words:
    digits = DIGITS if len(prefix) < MAX_DIGITS else ()
    return (*digits, END_TEXT) if prefix else digits


def _probability(words: Words, counts: Counter[tuple[Words, str]]) -> float:
    return math.prod(
        (counts[prefix, token] + SMOOTHING)
        / sum(counts[prefix, other] + SMOOTHING for other in _allowed_after(prefix))
        for prefix, token in _steps(words)
    )
