"""A user's tool in the middle of free text, on tiny random chat models."""

import json
import runpy
import shutil
import subprocess
import sys
import time
import warnings
from collections import Counter

import psutil
import pytest
import torch
from pytest import approx

from course_lib.core.randomness import seeded
from course_lib.data import read_dataset
from course_lib.errors import InputError, Notice
from course_lib.exact import EstimatedTarget, Target
from course_lib.gpu_check.training import routes_of
from course_lib.models.causal import load_causal
from course_lib.models.language import Language
from course_lib.models.tool import MAX_TURNS, TOOL_SECONDS
from course_lib.models.tool.replies import ReplyEncoder
from course_lib.race import Race
from course_lib.routes import RLOO
from course_lib.training import Run
from course_lib.tuning import train
from course_lib.worlds import calculator_world, gamble_world, text_world, tool_world
from course_lib.worlds.free_text import FreeWorld
from course_lib.worlds.users_tool import Tool
from tests.chat_models import CONTEXT, FAMILIES, saved_chat_model
from tests.conftest import ROOT
from tests.saved_models import loaded, saved_model, text_logp
from tests.tiny_networks import perturbed, tiny_free_world

pytestmark = pytest.mark.filterwarnings("error::course_lib.errors.Notice")

CALLS, REPLY = tuple("aeioubcdfg0123"), "[he at]"
ROWS = [{"prompt": "ab", "answer": "a"}, {"prompt": "a longer one?", "answer": "b"}]
TOOL_FILE = f"""
def tool(prompt, response, answer):
    print("asked")
    return f"[{{answer}}]" if response.endswith({CALLS}) else None

def reward(prompt, response):
    return response.count("[")
"""


def replying(reply=REPLY, calls=CALLS):
    """A local function, so that the tool's process does not import this file, and torch."""
    return lambda prompt, response: reply if response.endswith(calls) else None


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    made = {}

    def folder(name):
        if name not in made:
            made[name] = saved_chat_model(name, tmp_path_factory.mktemp(name))
        return made[name]

    return folder


def tiny_with(tool, max_tokens=4, max_turns=2, seconds=30):
    plain = tiny_free_world(max_tokens=max_tokens)
    plain.language.tokenizer.added_tokens_decoder = {}
    parts = plain.language, plain.reference.network, plain.prompts
    score = lambda texts: [text.count("b") / 6 for text in texts]  # noqa: E731
    return FreeWorld(*parts, score, plain.defaults, Tool(tool, max_turns, seconds))


def rollouts(batch):
    """Each response's prompt, tokens and policy mask, without the padding."""
    for row, prompt in enumerate(batch.prompts):
        for member in range(batch.group):
            real = batch.mask[row, member] > 0
            own = batch.policy_mask[row, member, real]
            yield prompt, batch.tokens[row, member, real].tolist(), own.tolist()


def start_of(tokenizer, prompt):
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("name", ["llama", "gemma", "gpt2", "qwen, plain path"])
def test_masks_and_log_probabilities_match_plain_transformers(chat, name, monkeypatch):
    if "plain" in name:
        monkeypatch.setattr("course_lib.models.causal.is_usual", lambda _: False)
    folder = chat(name.partition(",")[0])
    settings = {"chat_template": True, "max_tokens": 20, "trained_blocks": "all"}
    world = text_world(["ab", "the cat"], model=folder, tool=replying(), max_turns=2, **settings)
    model, tokenizer = loaded(folder)
    policy = world.new_policy()
    with seeded(0):
        batch = policy.sample(world.prompts, 8)
    reply = tokenizer.convert_tokens_to_ids(["[", "he", tokenizer.tokenize("x a")[-1], "t", "]"])

    expected, turns = [], []
    for prompt, tokens, own in rollouts(batch):
        mask, calls = [], 0
        while len(mask) < len(tokens):  # the rule, followed by hand
            mask.append(1.0)
            last = tokenizer.decode(tokens[len(mask) - 1 : len(mask)], skip_special_tokens=True)
            if last.endswith(CALLS) and calls < 2 and len(mask) < 20:
                assert tokens[len(mask) :][: len(reply)] == reply[: 20 - len(mask)]
                mask, calls = [*mask, *[0.0] * len(reply)][:20], calls + 1
        assert own == mask
        turns.append(calls)
        ids = torch.tensor([start_of(tokenizer, prompt) + tokens])
        logp = model(ids).logits[0, -len(tokens) - 1 : -1].log_softmax(-1)
        expected.append(logp[range(len(tokens)), tokens] * torch.tensor(mask))
    assert batch.counts["tool_calls"].flatten().tolist() == turns and max(turns) == 2

    real, by_tool = batch.mask > 0, batch.mask > batch.policy_mask
    for logp in (policy.logp(batch), world.reference.logp(batch), batch.sampler_logp):
        assert logp[real].tolist() == approx(torch.cat(expected).tolist(), abs=1e-4)
        assert not logp[by_tool].any() and not logp[~real].any()
    ours = torch.autograd.grad(policy.logp(batch).sum(), list(policy.parameters()))
    theirs = torch.autograd.grad(torch.cat(expected).sum(), list(model.parameters()))
    norms = [torch.nn.utils.get_total_norm(gradients).item() for gradients in (ours, theirs)]
    assert norms[0] == approx(norms[1], rel=1e-4)
    assert perturbed(world.new_critic())(batch)[by_tool].all()
    with seeded(0):
        hot = policy.sample(["ab"], 4, temperature=2)
    for (prompt, tokens, own), drawn in zip(rollouts(hot), hot.sampler_logp[0], strict=True):
        logits = model(torch.tensor([start_of(tokenizer, prompt) + tokens])).logits[0] / 2
        logp = logits[-len(tokens) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
        assert drawn[: len(own)].tolist() == approx((logp * torch.tensor(own)).tolist(), abs=1e-4)
    assert (hot.mask > hot.policy_mask).any()
    part = batch.take_prompts([1]).take(torch.tensor([5, 0]))
    assert torch.equal(part.policy_mask, batch.policy_mask[1:, [5, 0]])


def test_trajectories_come_as_often_as_pausing_at_each_call_would_give():
    world = tiny_with(replying({"c": 3, "b.": 1}, "a"), max_turns=1)
    model, letters = tiny_free_world(max_tokens=4), "$abc."

    def listed(text, chance, has_called):
        if len(text) == 4:
            yield text, chance
            return
        ids = [[*map(letters.index, text), token] for token in range(5)]
        logp = model.reference.logp(model.language.from_ids(["a"], 5, ids))[0, :, len(text)]
        for letter, p in zip(letters, logp.exp().tolist(), strict=True):
            if letter in "$.":
                yield text + letter, chance * p
            elif letter == "a" and not has_called and len(text) < 3:
                for reply, share in (("c", 0.75), ("b.", 0.25)):  # its "." ends nothing
                    yield from listed(f"{text}a{reply}"[:4], chance * p * share, True)
            else:
                yield from listed(text + letter, chance * p, has_called)

    # A response's "." ends it, so scoring by hand must go past the tool's.
    model.language.ends[4] = False
    expected = dict(listed("", 1.0, False))
    with seeded(0):
        batch = world.reference.sample(["a"], 3000)
    seen = Counter("".join(letters[t] for t in tokens) for _, tokens, _ in rollouts(batch))
    assert sum(expected.values()) == approx(1) and set(seen) <= set(expected)
    for text, p in expected.items():
        assert abs(seen[text] - 3000 * p) < 4.5 * (3000 * p) ** 0.5 + 2, text


def test_tokens_stay_as_they_were_sampled(chat):
    """The tokenizer would write "h" and "e" as one token, and so would change what was drawn."""
    tool = replying("e", "h")
    world = text_world(["ab"], model=chat("llama"), chat_template=True, tool=tool, max_tokens=12)
    h, e, he = world.language.tokenizer.convert_tokens_to_ids(["h", "e", "he"])
    assert world.language.tokenizer.encode("he", add_special_tokens=False) == [he]
    with seeded(0):
        batch = world.reference.sample(world.prompts, 64)
    row, member, place = (batch.mask > batch.policy_mask).nonzero().T
    assert len(place) and (batch.tokens[row, member, place] == e).all()
    assert (batch.tokens[row, member, place - 1] == h).all()


@pytest.mark.parametrize("name", ["llama2", "qwen", "gemma"])
def test_a_reply_that_spells_a_special_token_stays_text(chat, name):
    model, tokenizer = load_causal(chat(name))
    core = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = core["model"]["vocab"]
    vocabulary |= {sign: len(vocabulary) + i for i, sign in enumerate("<>|_")}
    core["added_tokens"], core["post_processor"] = [], None
    spelling = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer.from_str(json.dumps(core)),
        eos_token=FAMILIES[name].closing,
    )
    spelling.add_tokens(["<think>"])
    encoder = ReplyEncoder(Language(spelling, model.config, 8, False))
    for text in (f"a{spelling.eos_token} at<think>\n", spelling.eos_token * 3, "\n\nthe"):
        ids = encoder.ids(text)
        assert spelling.added_tokens_decoder.keys().isdisjoint(ids)
        assert spelling.decode([vocabulary["x"], *ids]) == f"x{text}"


def test_a_response_goes_on_after_a_reply_that_spells_its_end(chat):
    tool = replying("[<|im_end|>]")
    world = text_world(["ab"], model=chat("qwen"), chat_template=True, tool=tool, max_tokens=24)
    with seeded(0):
        batch = world.reference.sample(world.prompts, 8)
    by_tool = batch.mask > batch.policy_mask
    assert by_tool.any() and not world.language.ends[batch.tokens[by_tool]].any()
    assert (by_tool[..., :-1] & (batch.policy_mask[..., 1:] > 0)).any()


def test_a_long_reply_is_cut_and_no_round_passes_the_models_last_position(chat):
    tool = replying({"x" * 100_000: 1, "xxxxxx": 2, "": 1})
    prompts = ["x" * (CONTEXT - 13), "x"]
    world = text_world(prompts, model=chat("gpt2"), chat_template=True, tool=tool, max_tokens=12)
    with seeded(0):
        batch = world.reference.sample(prompts, 16)
    assert batch.mask.shape[-1] == 12 and (batch.mask > batch.policy_mask)[..., -1].any()
    assert torch.allclose(world.reference.logp(batch), batch.sampler_logp, atol=1e-4)


@pytest.mark.parametrize(
    ("fault", "count", "said"),
    [
        ("1 / 0", "tool_raised", "raised ZeroDivisionError"),
        ("42", "tool_raised", "it returned 42, and not a text"),
        ("__import__('sys').exit()", "tool_raised", "raised SystemExit"),
        ("__import__('os')._exit(1)", "tool_raised", "ended its own process"),
        ("__import__('time').sleep(1000)", "tool_timed_out", "gave no answer in 1 s"),
        ("9**9**9**9", "tool_timed_out", "gave no answer in 1 s"),  # it never frees the GIL
    ],
)
def test_a_failing_call_costs_its_own_rollout_only(fault, count, said):
    def sampled(tool):
        with seeded(3):
            return tiny_with(tool, max_turns=1, seconds=1).reference.sample(["a", "bca"], 32)

    sound = sampled(replying("c", "a"))
    texts = [(p, tokens[: own.index(0)]) for p, tokens, own in rollouts(sound) if 0 in own]
    prompt, call = next(text for text in texts if texts.count(text) == 1)
    failing = (prompt, "".join("$abc."[token] for token in call))
    with pytest.warns(Notice, match=said):
        batch = sampled(lambda *x: eval(fault) if x == failing else "c" * (x[1][-1] == "a") or None)
    assert len(texts) > 1 and torch.equal(batch.counts["tool_calls"], sound.counts["tool_calls"])
    failed = batch.counts[count].flatten().tolist()
    assert sum(failed) == 1 == (batch.counts["tool_raised"] + batch.counts["tool_timed_out"]).sum()
    for has_failed, ours, theirs in zip(failed, rollouts(batch), rollouts(sound), strict=True):
        if has_failed:
            assert ours == (prompt, [*call, 0], [1] * len(call) + [0])
        else:  # up to the end of its reply; after that, its random numbers are others
            same = theirs[2].index(0) + 1 if 0 in theirs[2] else None
            assert ours[1][:same] == theirs[1][:same]


def test_a_hung_tool_does_not_outlive_a_killed_run(tmp_path):
    code = (
        "import os, pickle, sys, threading\n"
        "from course_lib.models.tool.process import ToolProcess\n"
        "tool = ToolProcess(sys.argv[1] + ':hang', 1)\n"
        "print(tool._process.pid, flush=True)\n"
        "threading.Timer(0.3, os._exit, [0]).start()\n"
        "tool.ask(('', ''), {}, 0, 1)"
    )
    (tmp_path / "hang.py").write_text(
        "import course_lib.models.tool.worker as worker\nworker.GRACE_SECONDS = 0\n"
        "def hang(*_):\n    import re; re.match('(a+)+$', 'a' * 99 + 'b')\n"
    )
    command = [sys.executable, "-c", code, tmp_path / "hang.py"]
    # The worker shares the pipe for errors, so this returns only once it has gone too.
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=60, check=True)
    assert int(ran.stdout)


def test_a_timeout_also_ends_the_programs_that_the_tool_started(tmp_path):
    def tool(*_):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        (tmp_path / "pid").write_text(str(child.pid))
        child.wait()

    with pytest.warns(Notice, match="no answer"):
        Tool(tool, 1, seconds=1).ask("", "", 0, 1)
    for _ in range(100):
        try:
            if psutil.Process(int((tmp_path / "pid").read_text())).status() == "zombie":
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("It is still running.")


def test_a_function_from_a_cell_is_copied_with_what_it_reads():
    cell = {"__name__": "__main__"}
    exec(
        "import re, urllib.parse\nPATTERN, calls = re.compile('a+'), 0\n"
        "def factorial(n): return n * factorial(n - 1) if n else 1\n"
        "def count():\n    global calls; calls += 1\n"
        "def make(mark):\n"
        "    def tool(prompt, response, *, end='!'):\n"
        "        count(); size = max(len(run) for run in PATTERN.findall(response))\n"
        "        return urllib.parse.quote(mark) + f'{factorial(size)} {calls}{end}'\n"
        "    return tool",
        cell,
    )
    tool = Tool(cell["make"](" "), 1, 30)
    assert [tool.ask("", "baaa", 0, 99).text for _ in "12"] == ["%206 1!", "%206 2!"]
    assert cell["calls"] == 0


def test_an_object_of_a_class_from_a_cell_can_be_the_tool():
    cell = {"__name__": "__main__"}
    exec(
        "class Atlas:\n"
        "    def __init__(self, pages): self.pages = pages\n"
        "    def look_up(self, prompt, response): return self.pages.get(response)",
        cell,
    )
    tool = Tool(cell["Atlas"]({"Peru": "Lima"}).look_up, 1, 30)
    assert [tool.ask("", said, 0, 99).text for said in ("Peru", "Oz")] == ["Lima", None]


def as_in_trl(a: int, b: int) -> int:
    return a + b


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tool": as_in_trl}, r"takes \(a, b\), annotated as numbers"),
        ({"tool": 3}, "tool must be a function"),
        ({"tool": lambda response: None}, r"The tool takes \(response\)"),
        ({"tool": lambda prompt, response, page: None}, "the tool needs the column 'page'"),
        ({"tool": lambda *_, held=(x for x in ""): None}, "cannot be copied there.*in a file"),
        ({"tool": replying(), "max_turns": 0}, "max_turns must be"),
        ({"tool": replying(), "tool_seconds": 0}, "tool_seconds must be"),
        ({"max_turns": 2}, "no tool was given"),
    ],
)
def test_a_bad_tool_is_refused_before_the_model_is_loaded(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", model="absent", prompts=ROWS, reward=lambda *_: 0, **settings)
    with pytest.raises(InputError, match=message):
        text_world(read_dataset(ROWS), model="absent", **settings)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def go(chat):
    def go(folder, **settings):
        usual = {"model": chat("llama"), "prompts": ROWS, "steps": 3, "max_tokens": 8, "group": 4}
        usual |= {"reward": lambda _, response: len(set(response)), "prompts_per_step": 2}
        usual |= {"tool": replying({"[x]": 1, "[yy]": 1}), "eval_samples": 4, "progress": False}
        return train(folder, **usual | settings)

    return go


def stopped(go, folder, **settings):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        go(folder, on_step=stop, **settings)


def test_every_route_runs_with_no_special_case():
    world = tiny_with(replying({"c": 1, "bb": 1}, "a"))
    rough = EstimatedTarget(world, 0.25, samples=2, reference_samples=2)
    batch = world.reference.sample(world.prompts, 16)
    by_tool = batch.mask > batch.policy_mask
    for name in set(routes_of(world, every_family=True)) - {"distill"}:
        route = Race(world, pairs=16, proposals=64).route(name)
        run = Run(route, world, steps=3, measured_against=rough)
        run.advance(2, seconds=0)
        change = run.policy.logp(batch) - world.reference.logp(batch)
        assert change.any() and by_tool.any() and not change[by_tool].any(), name


@pytest.mark.parametrize("route", ["ppo", "dpo"])  # dpo also samples the reference
def test_training_goes_on_past_errors_and_counts_every_call(go, tmp_path, route):
    def tool(prompt, response):
        if response.endswith(CALLS):
            with (tmp_path / "calls").open("a") as file:
                file.write("!" if response[-1] in "ae" else ".")
            return "[x]" if response[-1] not in "ae" else 1 / 0

    with pytest.warns(Notice, match="the tool raised ZeroDivisionError") as notices:
        result = go(tmp_path / "run", route=route, tool=tool, steps=2, learning_rate=0.01)
    calls, report = (tmp_path / "calls").read_text(), result.report["tool"]
    assert (report["tool_calls"], report["tool_raised"]) == (len(calls), calls.count("!"))
    assert len(notices) == 1 and f"{len(calls)} calls: {calls.count('!')} raised" in repr(result)
    assert all(row["tool_calls"] > 0 == row["tool_timed_out"] for row in result.log)
    assert result.report["after"]["tool_calls"] > 0
    batch = result.policy.greedy(["ab"])
    assert not torch.equal(result.policy.logp(batch), result.world.reference.logp(batch))


def test_a_resumed_run_with_a_random_tool_ends_as_a_whole_one_does(go, tmp_path):
    whole = go(tmp_path / "whole")
    stopped(go, tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "changed")
    for settings, said in (
        ({"tool": None}, "has_tool = True"),
        ({"max_turns": 1}, "max_turns = 4"),
    ):
        with pytest.raises(InputError, match=said):
            go(tmp_path / "run", **settings)
    resumed = go(tmp_path / "run")
    for name in ("model.safetensors", "responses.jsonl"):
        assert (resumed.folder / name).read_bytes() == (whole.folder / name).read_bytes()
    assert resumed.report["tool"] == whole.report["tool"]

    with pytest.warns(Notice, match="the tool changed"):
        changed = go(tmp_path / "changed", tool=replying("[z]"))
    assert "[z]" in str(changed.before.responses) and "[x]" not in str(changed.before.responses)


def test_a_folder_from_before_tools_resumes_but_not_with_one(go, tmp_path):
    stopped(go, tmp_path, tool=None)
    saved = json.loads((file := tmp_path / "training_settings.json").read_text())
    del saved["settings"]["has_tool"]
    file.write_text(json.dumps(saved))
    with pytest.raises(InputError, match="has_tool = False"):
        go(tmp_path)
    result = go(tmp_path, tool=None)
    assert "tool" not in result.report and "tool_calls" not in result.log[-1]


def test_a_tool_that_is_never_called_is_pointed_out(go, tmp_path):
    with pytest.warns(Notice, match="None of the 8 responses .* called the tool"):
        go(tmp_path, tool=replying(calls="never"), steps=1)


def test_a_tool_with_typed_arguments_is_blamed_before_the_reward(go, tmp_path):
    with pytest.warns(Notice) as notices:
        go(tmp_path, tool=lambda a, b: a * b, reward=lambda prompt, response: 0, steps=1)
    assert "Things to try: fix the tool, which raised in" in str(notices[-1].message)


def test_training_says_when_it_ends_before_a_reset(go, tmp_path):
    with pytest.warns(Notice, match="only 1 of its 3 rounds"):
        go(tmp_path, route="resets", steps=1)


def test_the_commands_train_and_measure_with_a_tool_in_a_file(course, chat, tmp_path):
    (tmp_path / "mine.py").write_text(TOOL_FILE)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    shutil.copytree(chat("qwen"), tmp_path / "start")
    task, tool = "--prompts rows.json --reward mine.py:reward --json", "--tool mine.py:tool"
    status, out, _ = course(f"train run --model start {task} {tool} --max-turns 1 --steps 1")
    assert status == 0 and json.loads(out)["tool"]["max_turns"] == 1
    rows = list(map(json.loads, (tmp_path / "run/responses.jsonl").read_text().splitlines()))
    assert any("[b]" in row["response"] for row in rows)
    assert max(row["tool_calls"] for row in rows) == 1

    measure = f"measure run --reference start {task} --beta 1 --samples 16"
    with_tool = json.loads(course(f"{measure} {tool}")[1])
    assert "kl_to_target" in with_tool["unreliable"] and "tool is random" in with_tool["warning"]
    _, out, err = course(measure)
    assert "was trained with a tool" in err and json.loads(out)["reward"] < with_tool["reward"] - 1


def test_the_help_gives_the_tools_real_defaults(course):
    said = " ".join(course("train --help")[1].split())
    assert f"in a response ({MAX_TURNS})" in said and f"one call ({TOOL_SECONDS:g})" in said


def test_the_example_charges_for_a_call_and_holds_out_other_products():
    example = runpy.run_path(str(ROOT / "examples/calculator/calculator.py"))
    assert example["calculator"]("", "calc(12 * 34)") == " = 408"
    assert example["calculator"]("", "calc(12 * 34) = 4") is None
    texts = ["4 * 9 = 36", "calc(4 * 9) = 36", "4 * 9 = 136", "calc(4 * 8) = 32"]
    assert [example["reward"]("", text, 36) for text in texts] == approx([1, 0.3, 0, -0.7])
    trained, held_out = (
        {frozenset(row["prompt"][:-1].split()) for row in rows} for rows in example["rows"]()
    )
    assert len(held_out) == 24 and trained.isdisjoint(held_out)


def test_an_estimated_target_warns_where_it_would_tilt_the_dice():
    gamble = gamble_world(reliability=0.5, prize=1.0)
    estimate = EstimatedTarget(gamble, 0.5, reference_samples=4000)
    assert estimate.log_z > Target(gamble, 0.5).log_z + 5 * estimate.log_z_error
    assert "the tool is random" in estimate.warning
    assert not EstimatedTarget(calculator_world(), 0.5, reference_samples=400).warning
    world = tiny_with(replying("c", "a"))
    rough = EstimatedTarget(world, 5.0, samples=8, reference_samples=32)
    assert "if the tool is random" in rough.measure(world.new_policy()).warning


def test_a_saved_run_is_held_to_its_tool(tmp_path):
    def run(tool):
        world = tiny_with(tool)
        rough = EstimatedTarget(world, 0.25, samples=2, reference_samples=2)
        return Run(RLOO(4), world, steps=1, measured_against=rough)

    with warnings.catch_warnings(action="ignore", category=Notice):
        run(replying("c", "a")).train(progress=False).save(tmp_path / "run.pt")
    assert run(replying("c", "a")).restore(tmp_path / "run.pt").step == 1
    with pytest.raises(InputError, match="the tool"):
        run(replying("b", "a")).restore(tmp_path / "run.pt")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_counted_world_takes_its_chances_from_the_model_and_the_tool(kind, tmp_path):
    def allowed(_, response):
        return ["a", "b"] if len(response.split()) in (0, 2) else None

    def tool(_, response):
        return {"c": 3, "a": 1} if response == "b" else None

    folder = saved_model(kind, tmp_path)
    world = tool_world(["c"], allowed, tool, lambda _, y: y.endswith("c a"), model=folder)
    model, tokenizer = loaded(folder)

    def chance(before, word):
        scores = [text_logp(model, tokenizer, before, f" {choice}") for choice in "ab"]
        return torch.tensor(scores).softmax(0)["ab".index(word)].item()

    expected = {"a": chance("c", "a")} | {
        f"b {reply} {word}": chance("c", "b") * share * chance(f"c b {reply}", word)
        for reply, share in (("c", 0.75), ("a", 0.25))
        for word in "ab"
    }
    [texts], policy = world.enumeration.responses, perturbed(world.new_policy())
    found = world.enumeration.logp(world.reference)[0].exp().tolist()
    assert dict(zip(texts, found, strict=True)) == approx(expected, abs=1e-5)
    batch = world.encode(["c"], [["b c a"]])
    assert batch.policy_mask[0, 0].tolist() == [1, 0, 1, 1]
    assert policy.logp(batch)[0, 0, 1].exp().item() == approx(0.75)
    hot = policy.sample(["c"], 64, temperature=5)
    replies = hot.sampler_logp[hot.mask > hot.policy_mask].exp()
    assert replies.round(decimals=9).unique().tolist() == [0.25, 0.75]
