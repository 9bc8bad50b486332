"""Memory follows the size of the job, and working in parts changes no result."""

import csv
import gzip
import itertools
import json
import math
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from course_lib.audit import audit_loss
from course_lib.audit.expected_gradient import ExpectedGradient
from course_lib.audit.pipeline import checked_job
from course_lib.audit.simulation import tried_out
from course_lib.core import ragged
from course_lib.core.randomness import seeded
from course_lib.data import read_preferences, read_prompts, text
from course_lib.data.json_values import JsonValues
from course_lib.errors import InputError, Notice
from course_lib.exact import Target, beta_choices
from course_lib.hardware import peak_memory
from course_lib.maths import preferences
from course_lib.models import network
from course_lib.models.gpt2.network import FastGPT2
from course_lib.race import Race
from course_lib.routes import DPO, GRPO, RLOO, PopulationDPO, Rejection, compare
from course_lib.routes.registry import ROUTES
from course_lib.training import Run, fit_reward_model
from course_lib.tree import batch as tree_batch
from course_lib.tree import prefix_tree, token_table
from course_lib.worlds import grammar, text_reward, write_table
from tests.small_worlds import by_decimals, tables, world_of
from tests.tiny_networks import LetterTokenizer, every_model_output, tiny_gpt2, tiny_gpt2_world

LONG = " ".join(["on"] * 256)


def megabytes(work):
    """The most that Python and NumPy held, plus the most that tensors did."""
    with peak_memory() as tensors:
        torch.zeros(1).add(1)  # the counter imports much on its first use
        tracemalloc.start()
        try:
            work()
            return (tracemalloc.get_traced_memory()[1] + tensors.bytes) / 1e6
        finally:
            tracemalloc.stop()


def short(count):
    return {f"w{i}": (1 + i % 5, i % 3 / 2) for i in range(count)}


def skewed(wide, prompts, long=LONG):
    """One prompt with many responses, one of them long, among prompts with two."""
    others = {f"p{i}": short(2) for i in range(prompts)}
    return {"first": short(3), "wide": short(wide) | {long: (wide, 1.0)}, **others}


def finish(race, name):
    run = race.run(name).train(progress=False)
    return run, run.predict()


def test_a_long_response_and_a_wide_prompt_cost_only_their_own_size(tmp_path):
    def work():
        world = world_of(skewed(1500, 1500))
        target = Target(world, 0.5)
        write_table(tmp_path / "best.csv", world, target.policy)
        beta_choices(world.with_reward(text_reward(world, lambda _, response: len(response))))
        with pytest.raises(InputError, match="Too large to audit"):
            audit_loss(lambda logp: logp.sum(), world)

    assert megabytes(work) < 9  # one (prompt, response) tensor is 18


def test_an_audit_makes_its_batches_a_chunk_at_a_time():
    world = world_of(skewed(250, 250, long="w"))
    job = checked_job(lambda logp, reward: (reward * logp.sum(-1)).sum(), world, group=32)
    gradient = ExpectedGradient(tried_out(job), job.task, 2, np.random.default_rng(0))
    assert megabytes(lambda: gradient(job.task.reference)) < 45  # all at once takes 72


@pytest.mark.parametrize("name", ["exact", "dpo", "rejection"])
def test_routes_that_need_no_tokens_do_not_pad_to_the_longest_response(name):
    race = Race(world_of(skewed(1000, 100)), steps=1, pairs=20, proposals=100)
    assert megabytes(lambda: finish(race, name)) < 13  # a padded minibatch is 27


def test_a_reward_model_does_not_pad_to_the_longest_response():
    world = world_of(skewed(300, 100))

    def work():
        pairs = compare(world.reference, world.prompts, world.reward, 100)
        Target(world.with_reward(fit_reward_model(world, pairs, steps=2)), 0.5)

    assert megabytes(work) < 10  # one side of the pairs, padded, is 21


@pytest.mark.parametrize("route", [DPO(5000), Rejection(10_000)], ids=["dpo", "rejection"])
def test_a_large_draw_takes_a_few_bytes_for_each_response(monkeypatch, route):
    monkeypatch.setattr(tree_batch, "PART", 20_000)
    world = world_of({f"p{i}": short(2) for i in range(100)})
    assert megabytes(lambda: Run(route, world).predict()) < 6  # a million responses


def test_all_the_pairs_of_a_wide_prompt_are_not_held_at_once():
    world = world_of({"p": short(3000)})
    run = Run(PopulationDPO(world.enumeration), world, steps=1)
    assert megabytes(lambda: run.train(progress=False)) < 30  # they are 72


@pytest.mark.parametrize(("group", "prompts", "rewards"), [(8, 100, 10), (2, 1, 1500)])
def test_grpo_s_prediction_keeps_little_for_each_prompt(monkeypatch, group, prompts, rewards):
    monkeypatch.setattr("course_lib.exact.grpo_solver.MOST_PASSES", 1)
    graded = {f"w{i}": (1, i / rewards) for i in range(rewards)}
    run = Run(GRPO(group), world_of({f"p{i}": graded for i in range(prompts)}))
    assert megabytes(run.predict) < 9


def test_a_grammar_does_not_hold_every_word_s_score_at_every_node(monkeypatch):
    monkeypatch.setattr(network, "SCORES_AT_ONCE", 100_000)
    body, slots = FastGPT2(tiny_gpt2(), 1, torch.device("cpu")), [short(3000), ["a"]]

    def work():
        grammar.GrammarWorld(body, LetterTokenizer(), ["x"], slots, lambda all_: [0] * len(all_))

    assert megabytes(work) < 30  # they are 72


def test_a_grammar_s_models_give_the_same_a_node_at_a_time(monkeypatch):
    whole = every_model_output(tiny_gpt2_world())
    monkeypatch.setattr(network, "SCORES_AT_ONCE", 1)
    torch.testing.assert_close(every_model_output(tiny_gpt2_world()), whole, rtol=1e-4, atol=1e-4)


def test_a_batch_of_too_much_padding_is_refused(monkeypatch):
    monkeypatch.setattr(token_table, "MAX_PADDED", 100_000)
    world = world_of(skewed(1000, 100))
    with pytest.raises(InputError, match="816 responses × the longest one's 257 tokens"):
        Run(RLOO(8), world).advance(1)


def test_a_table_of_too_many_blanks_is_refused():
    with pytest.raises(InputError, match="Too large to list: 7,102 prompts × up to 7,101"):
        world_of(skewed(7100, 7100))


def work_in_parts(monkeypatch):
    monkeypatch.setattr(ragged, "SMALL", 0)
    monkeypatch.setattr(tree_batch, "PART", 1)
    monkeypatch.setattr(preferences, "PAIRS_AT_ONCE", 50)


SKEWED = skewed(60, 12, long=" ".join(["on"] * 30)) | {"zero": short(5) | {"w1 w2": (0.0, 9.0)}}


def test_the_target_in_blocks_is_the_one_from_the_definitions(monkeypatch):
    work_in_parts(monkeypatch)
    world = world_of(SKEWED)
    target = Target(world, 0.3)
    assert world.enumeration.listing is not None and target.logp.shape == (15, 61)
    for row, entries in enumerate(SKEWED.values()):
        truth, blanks = by_decimals(entries, 0.3), 61 - len(entries)
        assert target.logp[row].tolist() == approx(truth.pop("logp") + [-math.inf] * blanks)
        assert target.rewards[row].tolist() == [r for _, r in entries.values()] + [0] * blanks
        assert {name: getattr(target, name)[row].item() for name in truth} == approx(truth)
    padded = target.policy.logp(world.enumeration.batch).sum(-1)
    assert torch.allclose(padded, target.logp)


@pytest.mark.parametrize("name", ROUTES)
def test_a_route_ends_in_the_same_place_in_parts_as_whole(monkeypatch, name):
    def figures():
        run, prediction = finish(Race(world_of(SKEWED), steps=4, pairs=3000, proposals=500), name)
        predicted = prediction.end.kl_to_target if prediction.end else -1
        return run.latest.kl_to_target, run.latest.reward, run.latest.samples, predicted

    whole = figures()
    work_in_parts(monkeypatch)
    assert figures() == approx(whole, rel=1e-6)


def test_a_user_s_reward_still_sees_every_prompt_at_once(monkeypatch):
    work_in_parts(monkeypatch)
    world = world_of(SKEWED)
    by_row = torch.linspace(0, 1, 15 * 61, dtype=torch.float64).view(15, 61)

    def reward(batch):
        assert batch.prompts == world.prompts
        return by_row.gather(1, world.locate(batch))

    changed = world.with_reward(reward)
    Run(DPO(10), changed)
    with pytest.warns(Notice, match="no upper bound"):
        assert Run(Rejection(10), changed).target.rewards[1].equal(by_row[1])


def test_a_response_that_repeats_in_a_large_batch_is_scored_once(monkeypatch, toy):
    monkeypatch.setattr(tree_batch, "LARGE", 1000)
    with seeded(0):
        batch, sizes = toy.reference.sample(toy.prompts, 2000), []

    def score(some):
        sizes.append(len(some.prompts) * some.group)
        return toy.reference.logp(some).sum(-1)

    assert torch.allclose(batch.per_response(score), toy.reference.logp(batch).sum(-1))
    assert sum(sizes) <= 480


@given(tables)
def test_branches_are_numbered_as_saved_runs_expect(table):
    """Nodes as they first appear, and branches by their node and then as they first appear."""
    built = prefix_tree.tree_of(world_of(table))
    nodes, branches = {(prompt,): i for i, prompt in enumerate(table, start=1)}, {}
    for prompt, entries in table.items():
        for response in (response for response, (chance, _) in entries.items() if chance):
            path = (prompt, *response.split(), *[prefix_tree.END_TEXT] * built.has_end_token)
            for end in range(1, len(path)):
                is_last = end + 1 == len(path)
                child = 0 if is_last else nodes.setdefault(path[: end + 1], len(nodes) + 1)
                branches[nodes[path[:end]], path[end], child] = None
    words = [built.vocabulary[token] for token in built.token]
    found = list(zip(built.parent, words, built.child, strict=True))[2:]
    assert found == sorted(branches, key=lambda branch: branch[0])


def write_csv(file, rows):
    csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def write_lines(file, rows):
    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


WRITERS = {
    "a.csv": write_csv,
    "a.jsonl": write_lines,
    "a.jsonl.gz": write_lines,
    "a.json": lambda file, rows: json.dump(rows, file, ensure_ascii=False),
}


def saved(path, rows, encoding="utf-8"):
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", encoding=encoding, newline="") as file:
        WRITERS[path.name](file, rows)
    return path


@pytest.mark.parametrize("read", [read_preferences, read_prompts])
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_never_held_whole(tmp_path, monkeypatch, name, read):
    monkeypatch.setattr(text, "PIECE", 2**14)
    row = {"chosen": "🙂", "rejected": "b", "notes": "x" * 4000}
    path = saved(tmp_path / name, [{"prompt": f"p{i}", **row} for i in range(1000)])
    assert len(read(path)) == 1000
    assert megabytes(lambda: read(path)) < 2  # of 4 in the file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_piece_may_end_inside_a_character(tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr(text, "PIECE", 8)
    monkeypatch.setattr(text, "SAMPLE", 8)
    prompts = [f"{'a' * i}é汤🙂🙂\n{i}" for i in range(9)]
    path = saved(tmp_path / name, [{"prompt": prompt, "n": 1} for prompt in prompts], encoding)
    assert read_prompts(path) == prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_the_sample_that_tells_the_encoding_never_ends_inside_a_character(
    tmp_path, monkeypatch, encoding
):
    monkeypatch.setattr(text, "SAMPLE", 8)
    for prompt in (f"{'a' * i}{letters}b" for i in range(9) for letters in ("🙂🙂", "é汤é汤")):
        mark = "" if encoding == "utf-8" else "\ufeff"
        (tmp_path / "a.txt").write_bytes(f"{mark}{prompt}".encode(encoding))
        with warnings.catch_warnings(action="error"):
            assert read_prompts(tmp_path / "a.txt") == [prompt]


def test_a_file_that_changes_its_encoding_after_the_sample_is_refused(tmp_path):
    mixed = "café\n".encode() + b"plain\n" * text.SAMPLE + "café\n".encode("cp1252")
    (tmp_path / "a.txt").write_bytes(mixed)
    with pytest.raises(InputError, match="is not utf-8 throughout"):
        read_prompts(tmp_path / "a.txt")


def test_the_encoding_is_that_of_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 8)
    path = tmp_path / "a.txt"
    path.write_bytes(b"\n" * 2 * text.SAMPLE + "plain at first\ncafé\n".encode("cp1252"))
    with pytest.warns(Notice, match="Windows-1252"):
        assert read_prompts(path) == ["plain at first", "café"]
    path.write_bytes("café, as UTF-8\n".encode() + "café\n".encode("cp1252"))
    with pytest.warns(Notice, match="If 'cafÃ©,'"):
        read_prompts(path)
    path.write_bytes("cut short".encode("utf-16")[:-1])
    with pytest.raises(InputError, match="UTF-16 that is damaged"):
        read_prompts(path)
    path.write_bytes("no mark".encode("utf-16-le"))
    assert read_prompts(path, encoding="utf-16") == ["no mark"]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(json_values, max_size=4), st.sampled_from([None, 1]), st.integers(1, 20))
def test_an_array_in_pieces_is_read_as_json_loads_reads_it(array, indent, size):
    def outcome(read, source):
        try:
            return read(source)
        except json.JSONDecodeError as error:
            return error.lineno

    def in_pieces(source):
        return list(JsonValues(source[i : i + size] for i in itertools.count(0, size)).items())

    whole = json.dumps(array, indent=indent)
    for end in range(1, len(whole) + 1):  # cut short, and then whole
        assert outcome(in_pieces, whole[:end]) == outcome(json.loads, whole[:end])


def test_a_refused_file_is_closed(tmp_path, monkeypatch):
    """Windows locks an open file, and a notebook keeps the last error's frames."""
    path, opened = saved(tmp_path / "a.jsonl", [{"prompt": "a"}] * 3), []
    path_open = type(path).open
    monkeypatch.setattr(type(path), "open", lambda *a: opened.append(path_open(*a)) or opened[-1])
    with pytest.raises(InputError, match="'chosen' is missing") as kept:
        read_preferences(path)
    assert kept.traceback and [file.closed for file in opened] == [True]
