import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytest import approx

from course_lib.core import Route
from course_lib.errors import InputError
from course_lib.maths import leave_one_out
from course_lib.routes import DPO, PPO, RLOO, Reinforce, Rejection
from course_lib.training import Run
from tests.small_worlds import uneven_world
from tests.tiny_networks import tiny_free_world, tiny_gpt2_world

STORED = Path(__file__).with_name("stored")
WORLDS = {"table": uneven_world, "counted": tiny_gpt2_world, "free": tiny_free_world}


def record(run):
    return [replace(checkpoint, seconds=0) for checkpoint in run.history]


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(
    "route",
    [PPO(4, epochs=2, target_kl=0.1), Reinforce(4, "running-mean"), DPO(50), Rejection(400)],
    ids=lambda route: route.name,
)
def test_a_restored_run_is_the_run_it_would_have_been(tmp_path, world, route):
    def new():
        return Run(route, WORLDS[world](), steps=6, checkpoints=3, seed=3)

    whole, first = new().train(progress=False), new()
    first.advance()
    first.save(tmp_path / "run.pt")
    second = new().restore(tmp_path / "run.pt").train(progress=False)
    assert record(second) == record(whole)
    assert all(map(torch.equal, second.policy.parameters(), whole.policy.parameters()))


def test_autosave_keeps_the_step_at_which_ctrl_c_came(tmp_path, toy):
    steps_made = []

    def interrupting(reward):
        steps_made.append(1)
        if len(steps_made) == 7:
            signal.raise_signal(signal.SIGINT)
        return leave_one_out(reward)

    route = RLOO(advantage=interrupting)
    path, settings = tmp_path / "new" / "run.pt", {"steps": 20, "checkpoints": 4}
    with pytest.raises(KeyboardInterrupt):
        Run(route, toy, **settings).train(autosave=path)
    assert Run(route, toy, **settings).restore(path).step == 7
    resumed = Run(route, toy, **settings).train(autosave=path)
    assert resumed.latest.kl_to_target == Run(RLOO(), toy, **settings).train().latest.kl_to_target
    assert [file.name for file in path.parent.iterdir()] == ["run.pt"]


def test_another_run_or_file_is_neither_restored_nor_overwritten(tmp_path, toy):
    path, notes = tmp_path / "run.pt", tmp_path / "notes.txt"
    notes.write_text("mine")
    Run(RLOO(), toy, steps=5).train(progress=False).save(path)
    saved = path.read_bytes()
    others = {
        "beta = 0.5 where this one has 2.0": Run(RLOO(), toy, steps=5, beta=2),
        "the route's group = 8": Run(RLOO(4), toy, steps=5),
        "prompts": Run(RLOO(), uneven_world(), steps=5),
        "reference's reward": Run(RLOO(), toy.with_reward(lambda b: -toy.reward(b)), steps=5),
    }
    for message, other in others.items():
        for act in (other.restore, other.save):
            with pytest.raises(InputError, match=message):
                act(path)
    with pytest.raises(InputError, match="at step 5, which is past step 0"):
        Run(RLOO(), toy, steps=5).save(path)
    with pytest.raises(InputError, match="is not a saved run"):
        Run(RLOO(), toy, steps=5).train(autosave=notes)
    assert path.read_bytes() == saved and notes.read_text() == "mine"


def test_a_damaged_or_newer_file_is_refused(tmp_path, toy):
    path, run = tmp_path / "run.pt", Run(RLOO(), toy, steps=5)
    with pytest.raises(InputError, match="cannot be read"):
        run.restore(path)
    run.save(path)
    whole, state = path.read_bytes(), torch.load(path)
    at = whole.index(state["tensors"][0].numpy().tobytes()) + 40
    for damaged in (b"", whole[:-100], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            run.restore(path)
    torch.save({**state, "format": 2}, path)
    with pytest.raises(InputError, match="has format 2"):
        run.restore(path)


def stored_run(world):
    return Run(PPO(4, epochs=1, target_kl=0.1), WORLDS[world](), steps=8, checkpoints=2)


@pytest.mark.parametrize("world", WORLDS)
def test_a_run_saved_in_format_1_opens_with_the_policy_it_had(world):
    run = stored_run(world).restore(STORED / f"run-1-{world}.pt")
    assert run.step == 4 and run.route.beta != run.beta
    if world == "free":
        batch = run.world.encode(["a"], [["bb.", "c"]])
        drift = (run.policy.logp(batch) - run.world.reference.logp(batch)).sum(-1)
        assert drift[0].tolist() == approx([-0.0592, 0.0772], abs=1e-3)  # when it was saved
    else:
        assert run.target.measure(run.policy).reward == approx(run.latest.reward, abs=1e-4)
    assert run.train(progress=False).latest.step == 8


def test_a_save_with_another_function_or_argument_is_refused(tmp_path, toy):
    class Mine(Route):
        def __init__(self, group):
            self.group = group

        def step(self, policy, problem):
            yield from RLOO(self.group).step(policy, problem)

    pairs = [
        (RLOO(advantage=lambda r: -r), RLOO()),
        (RLOO(), RLOO(advantage=lambda r: -r)),
        (Mine(4), Mine(64)),
    ]
    for number, (saved, other) in enumerate(pairs):
        path = tmp_path / f"{number}.pt"
        Run(saved, toy, steps=2).train(autosave=path)
        assert Run(saved, toy, steps=2).restore(path).done
        with pytest.raises(InputError, match="saved from another run"):
            Run(other, toy, steps=2).restore(path)
