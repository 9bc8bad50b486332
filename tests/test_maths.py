"""Each equation against pencil or brute force. Many inputs come from bugs in real libraries."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from course_lib import maths
from course_lib.exact import Target, prefix_values
from course_lib.maths import k1, k2, k3
from course_lib.maths.preferences import population_loss, win_rate
from tests.small_worlds import uneven_world
from tests.tiny_networks import perturbed


def t(values):
    return torch.tensor(values, dtype=torch.float64)


def test_leave_one_out_by_pencil():
    advantage = maths.leave_one_out(t([[1, 0, 0], [2, 4, 9]]))
    assert advantage.flatten().tolist() == approx([1, -0.5, -0.5, -4.5, -1.5, 6])


def test_equal_rewards_give_no_advantage_even_in_float32():
    rewards = torch.full((1, 8), 0.7)
    assert not maths.leave_one_out(rewards).any() and not maths.group_advantage(rewards).any()
    assert not maths.whiten(rewards[None], torch.ones(1, 1, 8)).any()


def test_each_group_is_normalised_by_itself():
    advantage = maths.group_advantage(t([[0, 1], [10, 11]])).flatten()
    assert advantage.tolist() == approx([-1, 1, -1, 1], abs=1e-5)  # ±0.7071 with G − 1 for G


def test_gae_does_not_bootstrap_past_the_end():
    advantage = maths.gae(t([0, 1, 0]), t([0.5, 0.5, 2]), t([1, 1, 0]), 0.95)
    assert advantage.tolist() == approx([0.475, 0.5, 0])


def test_gae_at_lambda_one_is_the_return_less_the_value():
    advantage = maths.gae(t([0, 0, 1]), t([0.2, 0.4, 0.6]), t([1, 1, 1]), 1.0)
    assert advantage.tolist() == approx([0.8, 0.6, 0.4])


@given(
    st.lists(st.tuples(st.floats(-3, 3), st.floats(-3, 3)), min_size=1, max_size=6),
    st.integers(0, 3),
    st.floats(0, 1),
)
def test_gae_is_the_backward_recursion_whatever_lies_under_the_padding(steps, padding, lam):
    expected, later_value, later = [], 0.0, 0.0
    for reward, value in reversed(steps):
        later, later_value = reward + later_value - value + lam * later, value
        expected.insert(0, later)
    rewards, values = t(steps + [(math.nan, math.inf)] * padding).T
    mask = t([1] * len(steps) + [0] * padding)
    assert maths.gae(rewards, values, mask, lam).tolist() == approx(expected + [0] * padding)


def test_token_rewards_put_the_reward_on_the_last_real_token():
    rewards = maths.token_rewards(t([[2]]), t([[[1, -2, math.nan]]]), t([[[1, 1, 0]]]), 0.5)
    assert rewards.tolist() == [[[-0.5, 3, 0]]]


def test_every_token_weighs_the_same_in_means_and_whitening():
    values, mask = t([[4, 9, 9], [1, 1, 1]]), t([[1, 0, 0], [1, 1, 1]])
    assert maths.mean_over_tokens(values, mask) == 1.75
    low = -(3**-0.5)
    whitened = maths.whiten(values, mask).flatten().tolist()
    assert whitened == approx([3**0.5, 0, 0, low, low, low], abs=1e-5)


def test_the_clip_is_pessimistic_for_both_signs():
    loss = maths.clipped_loss(t([1.5, 0.5, 1.5, 0.5]), t([-1, -1, 1, 1]), 0.2)
    assert loss.tolist() == approx([1.5, 0.8, -1.2, -0.5])


def test_beta_rises_when_the_policy_is_too_far_from_the_reference():
    assert maths.adapted_beta(0.1, kl=0.5341, target_kl=0.1, gain=100 / 1000) == approx(0.102)
    assert maths.adapted_beta(0.1, kl=0.09, target_kl=0.1) == approx(0.099)


def test_dpo_sums_over_tokens():
    chosen = maths.implied_reward(t([-1, -1, -1]), t([-2, -2, -2]), 0.5)
    rejected = maths.implied_reward(t([-1]), t([-3]), 0.5)
    assert maths.preference_loss(chosen, rejected).item() == approx(0.4741, abs=5e-5)


def value_and_slope(function, at):
    x = torch.tensor(at, requires_grad=True)
    value = function(x)
    return value.item(), torch.autograd.grad(value, x)[0].item()


def test_extremes_stay_finite_in_float32():
    assert value_and_slope(lambda x: maths.preference_loss(x, 0 * x), -110.0) == (110, -1)
    assert value_and_slope(lambda x: k3(x, cap=10), -100.0) == (10, 0)
    assert all(map(math.isfinite, value_and_slope(k3, -100.0)))


@pytest.mark.parametrize("scale", [1, 300])
def test_the_population_loss_is_the_sum_over_all_pairs(scale):
    weight, reward = t([[0.5, 0.3, 0.2, 0]]), t([[0, 1, 0.4, 3]])
    score = (scale * t([[0.3, -1, 2, 0]])).requires_grad_()
    brute = -sum(
        2 * weight[0, i] * weight[0, j] * (reward[0, i] - reward[0, j]).sigmoid()
        * torch.nn.functional.logsigmoid(score[0, i] - score[0, j])
        for i, j in itertools.product(range(4), repeat=2)
    )  # fmt: skip
    loss = population_loss(weight, score, win_rate(weight, reward))
    assert loss.item() == approx(brute.item())
    assert torch.allclose(*(torch.autograd.grad(x, score)[0] for x in (loss, brute)))


TRUE = [0.4325, -0.2081, -0.2244]


@pytest.mark.parametrize(
    ("estimator", "use", "gradient"),
    [
        (k1, "reward", TRUE),
        (k2, "loss", TRUE),
        (k3, "weighted-loss", TRUE),
        (k1, "loss", [0, 0, 0]),
        (k3, "loss", [0.5, -0.1, -0.4]),
        (k3, "reward", [-0.0675, -0.1081, 0.1756]),
    ],
)
def test_expected_gradients_on_one_token(estimator, use, gradient):
    logp, ref_logp = t([0.7, 0.2, 0.1, 0]).log(), t([0.2, 0.3, 0.5, 0]).log()
    found = maths.estimator_gradient(estimator, use, logp, ref_logp)
    assert found.tolist() == approx([*gradient, 0], abs=5e-5)


@pytest.mark.parametrize(
    ("estimator", "use", "slope"),
    [(k1, "reward", 0.3574), (k3, "weighted-loss", 0.3574), (k1, "loss", 0), (k3, "loss", 0.5)],
)
def test_one_value_and_different_gradients(estimator, use, slope):
    logp, ref_logp = t([0.8, 0.2]).log(), t([0.3, 0.7]).log()
    assert maths.estimator_moments(estimator, logp, ref_logp).mean == approx(0.5341, abs=5e-5)
    assert maths.estimator_gradient(estimator, use, logp, ref_logp)[0] == approx(slope, abs=5e-5)


def test_moments_by_pencil():
    moments = maths.estimator_moments(k1, t([0.5, 0.5, 0]).log(), t([0.125, 0.75, 0.125]).log())
    up, down = math.log(4), math.log(2 / 3)
    assert [x.item() for x in moments] == approx([(up + down) / 2, ((up - down) / 2) ** 2, 0.5])
    full_softmax = maths.estimator_moments(
        k1, t([0.4, 0.35, 0.25]).log(), t([0.45, 0.45, 0.1]).log()
    )
    assert full_softmax.mean == approx(0.094, abs=5e-4)


@pytest.mark.parametrize(
    ("beta", "figures"),
    [(5, [0.0033, 0.78, 25, 1.4]), (0.5, [0.47, 0.37, 2.0, 0.10]), (0.1, [1.67, 2e-4, 0.08, 35])],
)
def test_which_estimator_is_quieter_depends_on_the_distance(book, beta, figures):
    target = Target(book, beta)
    one, three = (maths.estimator_moments(k, target.logp[1], target.ref_logp[1]) for k in (k1, k3))
    found = [one.mean, one.share_negative, *(m.variance.sqrt() / one.mean for m in (one, three))]
    assert [x.item() for x in found] == approx(figures, rel=0.1)


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), min_size=1, max_size=4),
    st.integers(1, 4),
)
def test_best_of_n_is_brute_force(rows, n):
    weight, reward = t([*rows, (1, 1)]).T
    p, expected = weight / weight.sum(), torch.zeros_like(weight)
    for draws in map(list, itertools.product(range(len(p)), repeat=n)):
        expected[max(draws, key=lambda i: reward[i])] += p[draws].prod()
    assert torch.allclose(maths.best_of_n_logp(p.log(), reward, n).exp(), expected)


def test_acceptance_and_entropy_by_pencil():
    assert maths.acceptance(t([0, 1]), 1.0, 0.5).tolist() == approx([math.exp(-2), 1])
    assert maths.acceptance(t([0, 1]), 1.0, 0).tolist() == [0, 1]
    assert maths.entropy(t([0.5, 0.5, 0]).log()) == approx(math.log(2))


def test_a_perfect_critic():
    world = uneven_world()
    # "a b" goes on to earn 1 or, half as often, 0.4.
    assert prefix_values(world, world.reference, 1.0)[0, 1].tolist() == approx([0.04, 0.4, 0.8, 0])
    policy, target = perturbed(world.new_policy()), Target(world, 0.5)
    at = target.measure(policy)
    start = prefix_values(world, policy, 0.5)[:, 0, 0].mean().item()
    assert start == approx(at.reward - 0.5 * at.kl_to_reference)
