import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from course_lib.errors import InputError
from course_lib.exact import Target, frontier
from course_lib.maths import kl, objective
from tests.small_worlds import by_decimals, tables, world_of
from tests.tiny_networks import perturbed

PENCIL = {"p": {"a": (0.5, 0), "b": (0.3, 1), "c": (0.2, 1), "never": (0, 9)}}


def test_pencil_case():
    target = Target(world_of(PENCIL), 1 / math.log(3))
    assert target.logp.exp()[0].tolist() == approx([0.25, 0.45, 0.3, 0])
    assert target.log_z.item() == approx(math.log(2))
    assert target.reward.item() == approx(0.75)


@given(tables, st.sampled_from([1e-4, 1e-3, 0.02, 0.5, 3, 1e2, 1e4]))
def test_agrees_with_sixty_digit_arithmetic(table, beta):
    target = Target(world_of(table), beta)
    for row, rows in enumerate(table.values()):
        right = by_decimals(rows, beta)
        assert target.logp[row, : len(rows)].tolist() == approx(right.pop("logp"), 1e-11, 1e-11)
        for name, value in right.items():
            assert getattr(target, name)[row].item() == approx(value, rel=1e-11, abs=1e-13)


@given(tables, st.floats(0.05, 20), st.integers(0, 99))
def test_the_identity_on_random_policies(table, beta, seed):
    world = world_of(table)
    target = Target(world, beta)
    logp = world.enumeration.logp(perturbed(world.new_policy(), 2.0, seed))
    left = objective(logp, target.ref_logp, target.rewards, beta)
    right = beta * target.log_z - beta * kl(logp, target.logp)
    assert (left - right).abs().max() < 1e-12


def test_beta_zero_is_the_reference_conditioned_on_its_best_reachable_reward():
    target = Target(world_of(PENCIL), 0)
    assert target.logp.exp()[0].tolist() == approx([0, 0.6, 0.4, 0])
    assert target.kl_to_reference.item() == approx(math.log(2))
    assert target.log_z.item() == target.kl_from_reference.item() == math.inf


@pytest.mark.parametrize(("top", "log_z"), [(0, math.log(0.25)), (-1, -math.inf)])
def test_log_z_at_beta_zero_follows_the_sign_of_the_top_reward(top, log_z):
    world = world_of({"p": {"a": (0.25, top), "b": (0.75, -2)}})
    assert Target(world, 0).log_z.item() == approx(log_z)


def test_beta_infinite_is_the_reference():
    target = Target(world_of(PENCIL), math.inf)
    assert target.logp.exp()[0].tolist() == approx([0.5, 0.3, 0.2, 0])
    assert (target.log_z.item(), target.kl_to_reference.item()) == approx((0, 0))


@pytest.mark.parametrize("beta", [-1, -1e-300, math.nan, -math.inf, "0.5", None])
def test_a_bad_beta_is_refused_by_name(toy, beta):
    with pytest.raises(InputError, match="beta"):
        Target(toy, beta)
    with pytest.raises(InputError, match="beta"):
        frontier(toy, [1, beta])


def test_kl_is_infinite_even_where_the_probability_rounds_to_zero():
    assert kl(torch.tensor([0.0, -2000.0]), torch.tensor([0.0, -math.inf])) == math.inf


def test_a_broken_policy_is_not_measured_as_a_good_one(toy):
    policy = perturbed(toy.new_policy(), math.nan)
    assert math.isnan(Target(toy, 0.5).measure(policy).kl_to_target)


def test_the_frontiers_slope_is_beta(toy):
    curve = frontier(toy, [0.7 - 1e-5, 0.7 + 1e-5])
    slope = curve.reward.diff(dim=0) / curve.kl_to_reference.diff(dim=0)
    assert slope.flatten().tolist() == approx([0.7] * 4, rel=1e-6)


@given(tables, st.sampled_from([0, 1e-4, 0.5, math.inf]))
def test_the_target_as_a_policy_has_the_targets_probabilities(table, beta):
    world = world_of(table)
    target = Target(world, beta)
    assert torch.allclose(world.enumeration.logp(target.policy).exp(), target.logp.exp())


def test_the_books_figures(book):
    target = Target(book, 0.5)
    assert target.log_z.tolist() == approx([0.1057, 0.7875, 1.7082, 1.3357], abs=5e-5)
    assert target.reward.mean().item() == approx(0.6364, abs=5e-5)
    assert target.kl_to_reference.mean().item() == approx(0.28856, abs=5e-6)
    assert target.kl_from_reference.mean().item() == approx(0.3088, abs=5e-5)
