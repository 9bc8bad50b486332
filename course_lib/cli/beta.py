"""`course beta`"""

from argparse import Namespace
from dataclasses import asdict, astuple

from course_lib.cli.output import print_json, print_table
from course_lib.exact.beta_choice import bargain, beta_choices, beta_for_kl, reward_spread
from course_lib.worlds.tasks import load_task


def run(arguments: Namespace) -> int:
    world = load_task(arguments.task)
    spread = reward_spread(world)
    choices = (
        beta_choices(world)
        if arguments.kl is None
        else [bargain(world, beta_for_kl(world, arguments.kl))]
    )
    if arguments.json:
        rows = [
            {key: v for key, v in asdict(choice).items() if key != "warning"} for choice in choices
        ]
        print_json({"task": arguments.task, "reward_spread": spread, "choices": rows})
    else:
        print_table(
            f"On {arguments.task}, the reward's standard deviation under π_ref is {spread:.3g}.",
            ["β", "KL(π* ‖ π_ref)", "π*'s reward"],
            (astuple(choice)[:3] for choice in choices),
        )
    return 0
