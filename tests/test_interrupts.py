"""Interrupt and bad settings, in a real kernel: one line, and nothing lost."""

import time

import pytest
from jupyter_client.manager import start_new_kernel

SET_UP = """
from course_lib.routes import *
from course_lib.training import *
from course_lib.views import *
from course_lib.worlds import *

class Loud(RLOO):
    def step(self, policy, problem):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == 3:
            print("at work", flush=True)
        yield from super().step(policy, problem)

toy = toy_world()
endless = dict(steps=10**7, checkpoints=10)
"""


@pytest.fixture(scope="module")
def execute():
    manager, client = start_new_kernel(startup_timeout=120)

    def run(code, interrupt_at=None):
        """What the cell printed, and its error's lines."""
        printed, errors = [], []

        def hear(message):
            content = message["content"]
            if message["msg_type"] == "error":
                errors.extend(content["traceback"])
            elif content.get("name") == "stdout":
                printed.append(content["text"])
                if content["text"].strip() == interrupt_at:
                    time.sleep(0.3)
                    manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=hear, timeout=120, stop_on_error=False)
        return "".join(printed).strip(), errors

    assert run(SET_UP) == ("", [])
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("cell", "name", "call"),
    [
        ("run = Run(Loud(), toy, **endless)\nawait watch(run)", "run", "await watch(run)"),
        ("await watch(Run(Loud(), toy, **endless))", "interrupted_run", "watch(interrupted_run)"),
        ("run = Run(Loud(), toy, **endless)\nrun.train()", "run", "run.train()"),
        (
            "lost = Run(Loud(), toy, **endless).train()",
            "interrupted_run",
            "interrupted_run.train()",
        ),
        (
            "run = Run(Loud(), toy, **endless).train()\nawait watch(run)",
            "interrupted_run",
            ".train()",
        ),
        ("run = Run(Loud(), toy, **endless)\nrun.advance(10**6)", "run", "run.train()"),
    ],
)
def test_an_interrupted_run_is_kept_as_it_stood(execute, cell, name, call):
    _, (line,) = execute(cell, interrupt_at="at work")
    step = int(execute(f"print({name}.step)")[0])
    assert (
        f"at step {step:,} of 10,000,000" in line and f"kept in `{name}`" in line and call in line
    )
    twin = f"Run(RLOO(), toy, **endless).advance({step + 2}).kl_to_target"
    assert execute(f"print({name}.advance(2).kl_to_target == {twin})") == ("True", [])


def test_an_interrupted_reward_model_is_kept(execute):
    execute("pairs = compare(toy.reference, toy.prompts, toy.reward, 1000)")
    execute("fit_reward_model(toy, pairs, steps=1)")
    cell = "print('at work', flush=True)\nfit_reward_model(toy, pairs, steps=10**7)"
    _, (line,) = execute(cell, interrupt_at="at work")
    assert "kept in `interrupted_reward`" in line
    lead = "(interrupted_reward(pairs.chosen) - interrupted_reward(pairs.rejected)).mean()"
    assert float(execute(f"print({lead}.item())")[0]) > 0


def test_a_bad_setting_is_a_message_and_a_readers_own_bug_keeps_its_traceback(execute):
    assert execute("x = 1\nRun(RLOO(), toy, steps=0)")[1] == [
        "InputError: steps must be a whole number of at least 1, not 0.",
        "At line 2: Run(RLOO(), toy, steps=0)",
    ]
    cell = "from course_lib.data import checked_score\nchecked_score(lambda *_: 1 / 0, 'a', 'b')"
    assert "Traceback" in "".join(execute(cell)[1])
