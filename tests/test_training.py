import math
import signal
from dataclasses import dataclass

import pytest
import torch
from pytest import approx

from course_lib.core import Reward, Route, Update
from course_lib.errors import InputError, TrainingError
from course_lib.routes import PPO, RLOO
from course_lib.training import Run
from course_lib.training.optimiser import CosineAdam
from tests.small_worlds import uneven_world


def weights(run):
    return torch.cat([weight.flatten() for weight in run.policy.parameters()])


def test_a_run_depends_on_its_seed_alone(either_world):
    def new(**settings):
        return Run(RLOO(4), either_world, steps=12, **settings)

    alone = new(seed=1).train(progress=False)
    interrupted, other = new(seed=1, checkpoints=2), new(seed=2)
    for steps in (5, 1, 100):
        torch.rand(3)
        interrupted.advance(steps)
        other.advance(steps)
    assert torch.equal(weights(alone), weights(interrupted))
    assert not torch.equal(weights(alone), weights(other))


def test_a_run_leaves_the_callers_random_stream_alone(toy):
    before = torch.get_rng_state()
    Run(RLOO(), toy, steps=3).train(progress=False)
    assert torch.equal(before, torch.get_rng_state())


def test_the_record_and_the_progress_bar(toy, capsys):
    run = Run(RLOO(group=3), toy, steps=10, checkpoints=3).train()
    assert [checkpoint.step for checkpoint in run.history] == [0, 4, 8, 10]
    assert run.latest.samples == run.latest.reward_calls == 10 * 4 * 3
    assert run.history[0].kl_to_reference == 0
    printed = capsys.readouterr()
    assert "10/10" in printed.err and not printed.out


@dataclass
class Loss(Route):
    """Whatever `of` makes of the sampled log-probabilities, from step `start` on."""

    of: object
    start: int = 1
    calls: int = 0

    def step(self, policy, problem):
        self.calls += 1
        batch = policy.sample(problem.prompts, 4)
        logp = policy.logp(batch)
        yield Update(self.of(logp) if self.calls >= self.start else logp.mean())


def test_the_loop_is_torchs_adam_with_torchs_cosine_schedule():
    world = uneven_world()
    run = Run(Loss(lambda logp: logp.square().mean()), world, steps=20, seed=3).train()
    policy = world.new_policy()
    optimiser = torch.optim.Adam(policy.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 20, eta_min=0.001)
    torch.manual_seed(3)
    for _ in range(20):
        optimiser.zero_grad()
        policy.logp(policy.sample(world.prompts, 4)).square().mean().backward()
        optimiser.step()
        schedule.step()
    assert weights(run).tolist() == approx(policy.logits.tolist(), abs=1e-6)


@pytest.mark.filterwarnings("error")
def test_each_update_has_the_rate_of_its_step_whichever_step_comes_first():
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimiser = CosineAdam([weight], 0.1, 10)
    for step in (1, 1, 2, 5, 5, 9):
        before = weight.item()
        optimiser.descend([torch.ones_like(weight)], step)  # Adam then moves by its rate
        rate = 0.1 * (0.02 + 0.98 * (1 + math.cos(math.pi * step / 10)) / 2)
        assert before - weight.item() == approx(rate, rel=1e-6) and weight.grad is None


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda logp: (logp * 0).sum() / 0, "the loss is nan. Likely cause: .*division"),
        (lambda logp: (logp * 0).sum().sqrt(), "the gradient is NaN.*square root"),
        (lambda logp: logp, "the loss must be one number"),
        (lambda logp: logp.mean().detach(), ".*carries a gradient"),
    ],
)
def test_a_bad_loss_stops_with_its_step_and_cause_and_spares_the_policy(toy, loss, cause):
    run = Run(Loss(loss, start=7), toy)
    with pytest.raises(TrainingError, match=f"stopped at step 7: {cause}"):
        run.train()
    assert weights(run).isfinite().all()


def test_a_nan_reward_is_named():
    world = uneven_world()
    honest = world.reward
    world.reward = Reward(lambda batch: honest(batch) * math.nan)
    with pytest.raises(TrainingError, match=r"step 1: .*the reward function returned NaN"):
        Run(RLOO(), world).train()


@pytest.mark.parametrize(
    "setting",
    [
        {"beta": -1},
        {"beta": math.inf},
        {"steps": 0},
        {"steps": 2.5},
        {"learning_rate": math.nan},
        {"seed": -1},
        {"checkpoints": 0},
    ],
)
def test_a_bad_setting_is_refused_by_name(toy, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Run(RLOO(), toy, **setting)


def test_ctrl_c_waits_for_the_end_of_the_step(toy):
    class Interrupted(PPO):
        calls = 0

        def step(self, policy, problem):
            self.calls += 1
            for epoch, update in enumerate(super().step(policy, problem)):
                if (self.calls, epoch) == (3, 1):
                    signal.raise_signal(signal.SIGINT)
                yield update

    run = Run(Interrupted(), toy, steps=10, checkpoints=1)
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert run.step == run.latest.step == 3
    assert torch.equal(weights(run.train()), weights(Run(PPO(), toy, steps=10).train()))
