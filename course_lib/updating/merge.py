"""Merging a learner's notebook with the course's newer one, cell by cell."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from course_lib.updating import names
from course_lib.updating.notebook import (
    Cell,
    Notebook,
    Outline,
    cell_digest,
    digest,
    parse,
    serialise,
    source,
)

STAMP = "routes_to_pistar_merged"  # in a merged notebook's metadata: the version that it took in
EXERCISE_KEY = "routes_to_pistar"  # the grader's, which only an exercise notebook has
BOTH_CHANGED = "**Course update:** the cell above is the course's new one. Your version is below."
QUOTED = "**Course update:** your answer above still counts. The course's cell now reads:"
STILL_NEEDED = "**Course update:** the course dropped the cell above, but your code may need it."


@dataclass(eq=False)
class _Place:
    """A cell of the learner's, one of the new course's, or the two as versions of one cell."""

    mine: Cell | None = None
    new: Cell | None = None
    is_work: bool = False  # the learner wrote or changed `mine`


def merge(
    mine: Notebook, content: bytes, versions: Mapping[str, Outline], current: str
) -> tuple[bytes, int] | None:
    """The merged file and its number of new notes, or None if `mine` is up to date.

    `content` is the new notebook. `versions` has, by digest, each one that the learner may have
    started from, and `current` names the one that they were last given.
    """
    new, newest, stamp = parse(content), digest(content), mine["metadata"].get(STAMP)
    assert new is not None
    base = max(
        (key for key in versions if key != newest or key == current),
        key=lambda key: (_likeness(mine, versions[key]), key == stamp, key == current),
        default=newest,
    )
    if newest in (stamp, base):
        return None
    given = [cell for _, cell in versions[base]]
    my_order, new_order = _line_up(mine["cells"], new["cells"], given)
    if not any(place.is_work for place in my_order):
        return content, 0

    places, is_exercise = _weave(new_order, my_order), EXERCISE_KEY in new["metadata"]
    answers = _answers(my_order) if is_exercise else set()
    needed = _needed(my_order, new["cells"], answers) if is_exercise else []
    # The last definition is the one that is graded, so the learner's code keeps its order.
    if is_exercise and _own_code(places, needed) != _own_code(my_order, needed):
        places = _weave(my_order, new_order)
    cells = _with_unique_ids(_cells(places, set(given), answers, needed), new["cells"])

    metadata = new["metadata"] | mine["metadata"] | {STAMP: newest}
    if is_exercise:
        metadata[EXERCISE_KEY] = new["metadata"][EXERCISE_KEY]
    merged = new | {"cells": cells, "metadata": metadata, "nbformat_minor": 5}  # 4.5 has ids
    return serialise(merged), _notes_in(cells) - _notes_in(mine["cells"])


def _likeness(mine: Notebook, version: Outline) -> int:
    """How well a version fits. An old JupyterLab tab may have saved an earlier one over ours."""
    ids, digests = {cell["id"] for cell in mine["cells"]}, Counter(map(cell_digest, mine["cells"]))
    score = 0
    for id_, cell in version:  # one for a cell that is there, none if edited, less one if absent
        score += 1 if digests[cell] > 0 else 0 if id_ in ids else -1
        digests[cell] -= 1
    return score


def _line_up(
    mine: list[Cell], new: list[Cell], given: list[str]
) -> tuple[list[_Place], list[_Place]]:
    """The places in each side's order. One that has both cells is in both lists."""
    places = [_Place(mine=cell) for cell in mine]
    found: dict[int, _Place] = {}

    def pair(*traits: Callable[[Cell], Iterable[str]]) -> None:
        mine_have = [[set(trait(cell)) for trait in traits] for cell in mine]
        for index, cell in enumerate(new):
            wanted = [set(trait(cell)) for trait in traits]
            for place, has in zip(places, mine_have, strict=True):
                if index not in found and not place.new and all(map(set.__and__, has, wanted)):
                    place.new, found[index] = cell, place

    # Cutting and pasting a cell changes its id, and some editors drop ids.
    id_, text = (lambda cell: [cell["id"]]), (lambda cell: [cell_digest(cell)])
    for traits in ((id_, text), (text,), (id_, names.functions), (names.functions,), (id_,)):
        pair(*traits)

    unclaimed = Counter(given)  # counted, since a second copy of a cell is the learner's
    for place in sorted(places, key=lambda place: not place.new):
        assert place.mine
        own = cell_digest(place.mine)
        place.is_work = unclaimed[own] < 1 and not (place.new and cell_digest(place.new) == own)
        unclaimed[own] -= 1

    # An outdated cell gives way to the new one in its position, so what follows it stays there.
    index = 0
    for place in places:
        if not (place.new or place.is_work or index in found) and index < len(new):
            place.new, found[index] = new[index], place
        index = next((at + 1 for at, paired in found.items() if paired is place), index)
    return places, [found.get(index) or _Place(new=cell) for index, cell in enumerate(new)]


def _weave(first: list[_Place], second: list[_Place]) -> list[_Place]:
    """`first`, with each place that only `second` has after the one that it followed there."""
    woven, at = list(first), 0
    for place in second:
        if place not in woven:
            while place.new and at < len(woven) and not woven[at].new:
                at += 1  # a learner's cell belongs with the one before it
            woven.insert(at, place)
        at = woven.index(place) + 1
    return woven


def _own_code(places: list[_Place], needed: list[_Place]) -> list[_Place]:
    kept = (place for place in places if place.is_work or place in needed)
    return [place for place in kept if place.mine and place.mine["cell_type"] == "code"]


def _answers(places: list[_Place]) -> set[str]:
    """The names whose last definition is the learner's."""
    last = {name: place for place in places if place.mine for name in names.defined(place.mine)}
    return {name for name, place in last.items() if place.is_work}


def _needed(places: list[_Place], new: list[Cell], answers: set[str]) -> list[_Place]:
    """The course's old cells that define what the learner's code uses, and no new cell defines."""
    work = [place.mine for place in places if place.mine and place.is_work]
    supplied = answers.union(*map(names.defined, new))
    used, needed = set().union(*map(names.mentioned, work)), []
    for place in reversed(places):
        if place.mine and not place.is_work and names.defined(place.mine) & (used - supplied):
            needed.append(place)
            used |= names.mentioned(place.mine)
    return needed


def _cells(
    places: list[_Place], given: set[str], answers: set[str], needed: list[_Place]
) -> Iterator[Cell]:
    answered: set[str] = set()
    for place in places:
        mine, new = place.mine, place.new
        is_news = new is not None and cell_digest(new) not in given
        if mine and place in needed:
            yield from (mine, _note(STILL_NEEDED))
        if mine and place.is_work:
            answered |= names.defined(mine) & answers
            if new and is_news and not names.functions(new) & answered:
                yield from (new, _note(BOTH_CHANGED), mine)  # the learner's runs last, so it wins
                continue
            yield mine
        # A cell that the learner changed or deleted comes back only if the course changed it too.
        if new and (is_news or (mine and not place.is_work)):
            if names.functions(new) & answered:  # as code, it would replace the answer
                yield _note(f"{QUOTED}\n\n````python\n{source(new)}\n````")
            else:
                yield new


def _note(text: str) -> Cell:
    return {"cell_type": "markdown", "id": "", "metadata": {}, "source": text.splitlines(True)}


def _notes_in(cells: list[Cell]) -> int:
    return sum(source(cell).startswith((BOTH_CHANGED, QUOTED, STILL_NEEDED)) for cell in cells)


def _with_unique_ids(cells: Iterable[Cell], new: list[Cell]) -> list[Cell]:
    """The course's cells have the first claim, since the next update knows them by their ids."""
    listed, chosen = list(cells), dict[str, int]()
    for index, cell in sorted(enumerate(listed), key=lambda pair: pair[1] not in new):
        id_ = cell["id"]
        while not id_ or id_ in chosen:
            id_ = digest(f"{id_}{cell_digest(cell)}".encode(errors="replace"))
        chosen[id_] = index
        listed[index] = cell | {"id": id_}
    return listed
