import math
import statistics

import pytest
import torch
from pytest import approx

from course_lib.errors import InputError
from course_lib.exact import EstimatedTarget, Target
from course_lib.maths.sampled import effective_sample_size, log_mean_weight
from course_lib.routes import RLOO
from course_lib.training import Run
from course_lib.views import distance_figure, frontier_figure
from course_lib.views.scenes.estimates import estimated_training_scenes
from tests.small_worlds import world_of
from tests.tiny_networks import tiny_free_world

FIGURES = ("kl_to_target", "kl_to_reference", "reward")


def test_log_z_and_the_effective_size_by_pencil():
    log_weight = torch.tensor([[1.0, 3.0]]).log()
    value, error = log_mean_weight(log_weight)
    assert (value.item(), error.item()) == approx((math.log(2), 0.5))  # sd √2, over 2·√2
    assert effective_sample_size(log_weight).item() == approx(16 / 10)


def z_scores(world, beta, policy, figures, **sizes):
    exact = Target(world, beta).measure(policy)
    estimates = [EstimatedTarget(world, beta, seed=s, **sizes).measure(policy) for s in range(200)]
    for name in figures:
        errors = [getattr(e, f"{name}_error") for e in estimates]
        misses = [getattr(e, name) - getattr(exact, name) for e in estimates]
        yield [miss / error for miss, error in zip(misses, errors, strict=True)]


def assert_honest_error_bars(world, beta):
    sizes = {"samples": 64, "reference_samples": 256}
    halfway = Target(world, 2 * beta).policy
    for z in (
        *z_scores(world, beta, halfway, FIGURES, **sizes),
        *z_scores(world, beta, world.reference, FIGURES[::2], **sizes),
    ):
        assert abs(statistics.mean(z)) < 0.35 and 0.8 < statistics.stdev(z) < 1.25


def test_the_error_bars_are_the_real_spread_on_the_toy(toy):
    assert_honest_error_bars(toy, 0.5)


@pytest.mark.pretrained
def test_the_error_bars_are_the_real_spread_on_the_counted_gpt2(gpt2):
    assert_honest_error_bars(gpt2, 0.25)


def needle(chance):
    return world_of({"p": {"hay": (1 - chance, 0.0), "needle": (chance, 1.0)}})


def test_too_few_good_samples_get_a_warning_even_when_the_weights_are_equal():
    sizes = {"samples": 50, "reference_samples": 200}
    few = EstimatedTarget(needle(0.02), 0.05, **sizes)
    assert "effective samples" in few.warning and not few.at(2).warning and few.beta == 0.05
    world = needle(1e-6)
    missed = EstimatedTarget(world, 0.05, **sizes)
    assert missed.effective_samples.item() == approx(200)
    assert "near the top reward" in missed.measure(world.reference).warning

    unbounded = world.with_reward(world.reward.score)
    estimate = EstimatedTarget(unbounded, 0.05, **sizes).measure(Target(world, 0.05).policy)
    assert estimate.kl_to_target < -5 and "negative" in str(estimate)


def test_the_limits_of_beta(toy):
    target, policy = EstimatedTarget(toy, 0, samples=50), Target(toy, 0.5).policy
    greedy = target.measure(policy)
    assert greedy.kl_to_target == math.inf and "β = 0" in greedy.warning and greedy.reward > 0
    loose = target.at(math.inf).measure(policy)
    assert loose.kl_to_target == approx(loose.kl_to_reference)


def test_measuring_changes_neither_the_global_stream_nor_a_run():
    world = tiny_free_world()
    before = torch.get_rng_state()
    runs = [Run(RLOO(), world, steps=6, checkpoints=n).train(progress=False) for n in (1, 6)]
    assert torch.equal(torch.get_rng_state(), before)
    assert runs[0].latest.kl_to_target == runs[1].latest.kl_to_target


def test_a_pause_does_not_measure():
    run = Run(RLOO(), tiny_free_world(), steps=3, checkpoints=1)
    assert [run.advance(seconds=0).step for _ in range(3)] == [0, 0, 3]


def test_a_reward_that_is_not_a_number_is_named(toy):
    with pytest.raises(InputError, match="NaN or infinity"):
        EstimatedTarget(toy.with_reward(lambda batch: toy.reward(batch) * math.nan), 0.5)


def test_the_views_draw_each_error_bar_at_its_size():
    run = Run(RLOO(), tiny_free_world(), steps=2, checkpoints=1).train(progress=False)
    end, target = run.latest, run.measured_against
    low, high = distance_figure("", {"rloo": run}).data[-1].y
    assert (high - low) / 2 == approx(end.kl_to_target_error)
    low, high = frontier_figure("", target, {"rloo": run.history}).data[-1].y
    assert (low, high) == approx((end.reward - end.reward_error, end.reward + end.reward_error))
    caption = estimated_training_scenes(run, target)("bca").caption
    assert f"bca{end.examples['bca'][0][0]}" in caption and "±" in caption
