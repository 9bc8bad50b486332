"""A sure reward against a call to a random tool, from an even reference."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from course_lib.maths import kl
from course_lib.views import charts
from course_lib.views.chart import Axis, Chart, Scene, linear_axis, log_axis
from course_lib.views.style import TARGET

SURE = 0.5
FLOOR, CEILING = 1e-3, 100  # nats
STAKES = {"rare prize": (10.0, 0.0), "rare disaster": (1.0, -10.0)}  # if right, and if wrong
RELIABILITIES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


def call_log_odds(reliability: Tensor, beta: float, stakes: str) -> dict[str, Tensor]:
    """Where each ends, with unlimited data."""
    chance = torch.stack([reliability, 1 - reliability], -1)
    lead = torch.tensor(STAKES[stakes], dtype=chance.dtype) - SURE
    return {
        TARGET: chance @ lead / beta,
        "rejection": (chance.log() + lead / beta).logsumexp(-1),
        "dpo": (chance @ lead.sigmoid()).logit() / beta,
    }


def gamble_scene(reliability: float, beta: float, stakes: str) -> Scene:
    along, here = torch.arange(1, 100).double() / 100, round(100 * reliability) - 1
    ends = call_log_odds(along, beta, stakes)
    logp = {name: logsigmoid(torch.stack([x, -x], -1)) for name, x in ends.items()}
    calls = {name: x.sigmoid() for name, x in ends.items()}
    # In this order, rejection is the dashed curve in both charts.
    nats = {name: kl(logp[name], logp[TARGET]).clamp_min(FLOOR) for name in ("dpo", "rejection")}

    def chart(title: str, series: dict[str, Tensor], y_axis: Axis) -> Chart:
        curves = {name: (along.tolist(), y.tolist()) for name, y in series.items()}
        drawn = charts.lines(title, curves, linear_axis("the tool's reliability", [0, 1]), y_axis)
        return charts.marked(drawn, reliability, [y[here].item() for y in series.values()])

    right, wrong = STAKES[stakes]
    worth = reliability * right + (1 - reliability) * wrong
    standings = "; ".join(
        f"{name} calls {share[here]:.0%} and earns {SURE + share[here] * (worth - SURE):.2f}"
        for name, share in calls.items()
    )
    caption = (
        f"The tool pays {right:g} if right and {wrong:g} if wrong, so a call is worth {worth:.2f} "
        f"against a sure {SURE}. {standings}."
    )
    distance = log_axis(f"{charts.DISTANCE_LABEL} (floor {FLOOR:g})", [FLOOR, CEILING])
    both = [
        chart("How often does each call?", calls, linear_axis("chance of a call", [0, 1])),
        chart("How far from π*?", nats, distance),
    ]
    return Scene(both, caption.replace("-", "−"))
