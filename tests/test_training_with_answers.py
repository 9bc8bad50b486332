"""`train_with`, and the capstone's grading by distance."""

import re

import pytest

from course_lib.errors import InputError
from course_lib.grading import train_with
from course_lib.grading.exercises import BY_NAME
from course_lib.grading.judge import judge
from course_lib.grading.trial import ending_of, trial_run
from tests.right_answers import RIGHT_ANSWERS
from tests.small_worlds import world_of
from tests.tiny_networks import tiny_gpt2_world

PLUGGED = [name for name, exercise in BY_NAME.items() if exercise.plug]


def called(name, function):
    def answer(*arguments):
        return function(*arguments)

    answer.__name__ = name
    return answer


@pytest.mark.parametrize("name", PLUGGED)
def test_a_right_answer_in_another_style_drives_its_route_to_the_target(name, toy):
    run = trial_run(BY_NAME[name].plug, RIGHT_ANSWERS[name], toy, 0.5).train(progress=False)
    assert run.latest.kl_to_target < 0.06 * run.history[0].kl_to_target


@pytest.mark.parametrize("name", PLUGGED)
def test_every_route_with_an_answer_in_it_runs_on_a_network(name):
    world = tiny_gpt2_world()
    run = trial_run(BY_NAME[name].plug, BY_NAME[name].solution, world, 0.5)
    assert run.advance(2).kl_to_reference > 0


def test_the_run_really_uses_the_learners_function(capsys):
    train_with(called("kl_loss", lambda logp, ref_logp: (logp - ref_logp).sum(-1)))
    caption = capsys.readouterr().out
    start, mine, right = map(float, re.findall(r"\d\.\d{3}", caption)[:3])
    assert right < start / 10 and mine > start and "not holding it" in caption


def test_a_run_that_ends_at_another_betas_optimum_is_told_which(toy):
    right = BY_NAME["dpo_loss"].solution
    run = trial_run(BY_NAME["dpo_loss"].plug, lambda *a: right(*a[:3], 1.0), toy, 0.5)
    assert re.search(
        r"β = (1|0\.92|1\.1)\. .* too little", ending_of(run.train(progress=False)).story
    )


def test_a_task_whose_target_is_the_reference_can_be_judged():
    world = world_of({"p": {"a": (1, 2), "b": (1, 2)}})
    run = trial_run(BY_NAME["reinforce_loss"].plug, BY_NAME["reinforce_loss"].solution, world, 0.5)
    assert ending_of(run).kind == ""


def test_a_bug_that_the_end_point_hides_is_pointed_out(capsys):
    train_with(called("ppo_loss", lambda logp, old, a, *_: -(logp - old).exp() * a))
    assert "It arrives at π*. And yet it does not pass" in capsys.readouterr().out


def unwritten(*_):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (unwritten, "still to do"),
        (lambda shaped: None, "`return` missing"),
        (lambda shaped: shaped.sum() * float("nan"), "stopped at step 1"),
        (lambda shaped: shaped.no_such_thing, "shaped.no_such_thing"),
    ],
)
def test_an_answer_that_cannot_train_gets_a_message(capsys, answer, said):
    train_with(called("spread_loss", answer))
    assert said in capsys.readouterr().out


def test_an_unfinished_answer_loads_no_model(capsys, monkeypatch):
    monkeypatch.setattr(
        "course_lib.worlds.tasks.gpt2_world", lambda: pytest.fail("It loaded GPT-2.")
    )
    train_with(called("my_route", unwritten), task="gpt2")
    assert "still to do" in capsys.readouterr().out


def test_only_part_of_a_route_can_be_trained_with():
    with pytest.raises(InputError, match="not part of a route"):
        train_with(called("win_chance", lambda: 0.5))


def endless(policy, problem, group):
    batch = policy.sample(problem.prompts, group)
    while True:
        yield policy.logp(batch).mean()


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (endless, "at most 3"),
        (
            lambda p, problem, group: RIGHT_ANSWERS["my_route"](p, problem, group + 1),
            "only `group`",
        ),
        (lambda *a: RIGHT_ANSWERS["my_route"](*a).detach(), "carries a gradient"),
    ],
)
def test_the_capstones_rules(answer, said):
    result = judge(BY_NAME["my_route"], answer)
    assert result.status == "fail" and said in result.message
