"""A route's average gradient, beside the gradient of J by finite differences."""

import math

import torch

from course_lib.core import Problem
from tests.small_worlds import uneven_world
from tests.tiny_networks import perturbed


def problem_of(world, beta):
    return Problem(world.prompts, world.reference, world.reward, beta, world.new_critic)


def plain_objective(world, policy, beta):
    listed = world.enumeration
    rows = listed.logp(policy), listed.logp(world.reference), world.reward(listed.batch)
    cells = zip(*(row.flatten().tolist() for row in rows), strict=True)
    total = sum(math.exp(p) * (r - beta * (p - q)) for p, q, r in cells if p > -math.inf)
    return total / len(world.prompts)


@torch.no_grad()
def finite_difference(function, weights):
    slopes = torch.zeros_like(weights)
    for i in range(len(weights)):
        for sign in (1, -1):
            weights[i] += sign * 1e-6
            slopes[i] += sign * function() / 2e-6
            weights[i] -= sign * 1e-6
    return slopes


def ascent_direction(route, policy, problem, repeats):
    """The mean over `repeats` steps of minus the first update's gradient, and its error."""
    torch.manual_seed(0)
    route.prepare(problem)
    losses = (next(route.step(policy, problem)).loss for _ in range(repeats))
    draws = -torch.stack([torch.autograd.grad(loss, policy.logits)[0] for loss in losses])
    return draws.mean(0), draws.std(0) / math.sqrt(repeats)


def assert_unbiased(route, objective, scale=1.0, beta=0.7):
    """`route` makes the route from a world. Its gradient is `scale` times the objective's."""
    world = uneven_world()
    policy = perturbed(world.new_policy(), 1.0)
    right = scale * finite_difference(lambda: objective(world, policy, beta), policy.logits)
    mean, error = ascent_direction(route(world), policy, problem_of(world, beta), 3000)
    assert ((mean - right).abs() <= 4.5 * error + 0.004 * right.abs().max()).all(), "biased"
    assert error.max() < 0.03 * right.abs().max()  # or the line above would prove little
