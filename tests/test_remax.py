import json

import torch
from pytest import approx

from course_lib.routes.remax import ReMax
from tests.gradients import assert_unbiased, plain_objective, problem_of
from tests.small_worlds import world_of


def test_the_average_gradient_is_that_of_j_away_from_the_optimum() -> None:
    assert_unbiased(lambda world: ReMax(8), plain_objective)


def test_the_baseline_is_the_reward_of_each_prompts_greedy_response() -> None:
    # Any baseline passes the test above. Here the greedy response is worst for p and best for q.
    world = world_of({"p": {"a": (3, 2), "b": (2, 5)}, "q": {"a": (2, 1), "b": (3, 4)}})
    policy, problem = world.new_policy(), problem_of(world, 0.5)  # the KL penalty starts at 0
    torch.manual_seed(0)
    batch = policy.sample(problem.prompts, 16)
    advantage = problem.reward(batch) - torch.tensor([[2.0], [4.0]])
    expected = -(advantage * policy.logp(batch).sum(-1)).mean()
    torch.manual_seed(0)
    assert next(ReMax(16).step(policy, problem)).loss.item() == approx(expected.item())


def test_the_race_ends_near_its_prediction(course):
    race = json.loads(course("race --route remax --json")[1])
    (run,) = race["runs"]
    assert (run["route"], run["prediction_method"]) == ("remax", "closed-form")
    assert run["predicted_kl_to_target"] == approx(0)
    # The advantage is not 0 at π*, so some noise stays.
    assert run["kl_to_target"] < 0.05 * race["start_kl_to_target"]
