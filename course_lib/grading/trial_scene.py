"""A learner's run, drawn beside π* and beside a right answer's run."""

from collections.abc import Mapping

from course_lib.exact import Target
from course_lib.training import Run
from course_lib.views import charts
from course_lib.views.chart import Scene
from course_lib.views.scenes.responses import dot, mean_frontier, trail
from course_lib.views.style import ORANGE, TARGET, colours


def trial_scene(runs: Mapping[str, Run], caption: str) -> Scene:
    first = next(iter(runs.values()))
    target = first.measured_against
    assert isinstance(target, Target)
    curves, paths = {}, [dot(target.measure_logp(target.logp), ORANGE, TARGET, 20)]
    for (name, run), colour, size in zip(runs.items(), colours(list(runs)), (12, 7), strict=False):
        history = run.history
        curves[name] = ([c.step for c in history], [c.kl_to_target for c in history])
        paths += [trail(history, colour), dot(run.latest, colour, name, size)]
    distance = charts.lines("How far from π*?", curves, "step", charts.DISTANCE_LABEL, log_y=True)
    plane = charts.plane("Where does it end?", mean_frontier(first.world), paths)
    return Scene([distance, plane], caption)
