"""What a user might have stored with a release. Like `surface`, it runs on any release."""

import contextlib
import io
import json
from collections.abc import Callable
from pathlib import Path

import nbformat

from course_lib.cli.main import main
from course_lib.core import Route, World
from course_lib.core.randomness import seeded
from course_lib.exact import Target
from course_lib.routes import DPO, GRPO, PPO, Distill, Reinforce, Rejection, compare
from course_lib.training import Run
from course_lib.worlds import read_table, toy_world

ANSWERED = ("02_the_target.ipynb", "07_grpo.ipynb")


def _own_pairs(toy: World) -> DPO:
    with seeded(0):
        return DPO(compare(toy.reference, toy.prompts, toy.reward, 40), batch_size=8)


ROUTES: dict[str, Callable[[World], Route]] = {
    "ppo": lambda _: PPO(4, epochs=1, target_kl=0.1),
    "reinforce": lambda _: Reinforce(4, "running-mean"),
    "grpo": lambda _: GRPO(4, advantage=lambda reward, _: reward),
    "dpo": _own_pairs,
    "rejection": lambda _: Rejection(2000),
    "distill": lambda toy: Distill(Target(toy, 0.5).policy),
}


def new_run(name: str) -> Run:
    toy = toy_world()
    return Run(ROUTES[name](toy), toy, steps=8, checkpoints=2)


def table_figures(path: Path) -> dict[str, list[float]]:
    target = Target(read_table(path), 0.5)
    return dict(
        zip(("log_z", "reward"), (target.log_z.tolist(), target.reward.tolist()), strict=True)
    )


def write(root: Path, folder: Path) -> None:
    """Also writes `results.json`, which holds what the release itself made of each file."""
    ends = {}
    for name in ROUTES:
        run = new_run(name)
        run.advance()
        run.save(folder / f"{name}.pt")
        ends[name] = run.train(progress=False).latest.kl_to_target

    task = str(root / "examples/support_replies.csv")
    with contextlib.redirect_stdout(io.StringIO()):
        main(["race", "--task", task, "--route", "rloo", "--steps", "20", "--save", str(folder)])
    tables = {path.name: table_figures(path) for path in sorted(folder.glob("*.csv"))}

    for name in ANSWERED:
        notebook, solution = (nbformat.read(root / f / name, 4) for f in ("exercises", "solutions"))
        given = {cell.id for cell in notebook.cells}
        notebook.cells = [c for c in solution.cells if c.id in given or c.cell_type == "code"]
        for cell in notebook.cells:
            cell.metadata = {}
            if cell.cell_type == "code":
                cell.outputs = []
        nbformat.write(notebook, folder / name)
    results = json.dumps({"ends": ends, "tables": tables}, indent=1)
    (folder / "results.json").write_text(results + "\n", encoding="utf-8")
