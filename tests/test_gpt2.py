import os
import subprocess
import sys

import pytest
import torch
from pytest import approx

from course_lib.errors import InputError
from course_lib.models import pretrained, sentiment
from course_lib.models.gpt2 import prefixes
from course_lib.worlds import gpt2 as gpt2_module
from tests.tiny_networks import TINY_SLOTS, LetterTokenizer, perturbed, tiny_gpt2, tiny_gpt2_world


def plain_token_logp(model, tokenizer, slots, prompt, response):
    """One sentence alone through transformers, with the softmax cut down to each slot's words."""
    ids = torch.tensor([tokenizer.encode(f"{prompt} {response}")])
    logits = model(ids).logits[0, -len(slots) - 1 : -1]
    return [
        row[[tokenizer.encode(f" {w}")[0] for w in slot]].log_softmax(0)[slot.index(word)].item()
        for row, slot, word in zip(logits, slots, response.split(), strict=True)
    ]


def assert_scores_match(world, policy, batch, model, tokenizer, slots):
    scored = policy.logp(batch).tolist()
    for prompt, texts, rows in zip(batch.prompts, world.decode(batch), scored, strict=True):
        for text, row in zip(texts, rows, strict=True):
            assert row == approx(plain_token_logp(model, tokenizer, slots, prompt, text), abs=1e-4)


@pytest.mark.parametrize(("blocks", "chunk"), [(1, 512), (2, 512), (1, 3)])
def test_tree_scoring_matches_transformers_after_the_weights_have_moved(monkeypatch, blocks, chunk):
    monkeypatch.setattr(prefixes, "CHUNK", chunk)
    world, model = tiny_gpt2_world(blocks), tiny_gpt2()
    policy = perturbed(world.new_policy(), 0.1)
    model.transformer.load_state_dict(policy.network.transformers_state())
    batch = world.enumeration.batch
    assert_scores_match(world, policy, batch, model, LetterTokenizer(), TINY_SLOTS)


def test_more_trained_blocks_than_the_model_has_are_refused():
    with pytest.raises(InputError, match="trained_blocks is limited to 2"):
        tiny_gpt2_world(3)


@pytest.mark.pretrained
def test_tree_scoring_matches_transformers_on_distilgpt2(gpt2):
    model, tokenizer = pretrained.load(pretrained.LANGUAGE_MODEL, "AutoModelForCausalLM")
    assert min(map(len, gpt2.enumeration.responses)) >= 500
    batch = gpt2.enumeration.batch.take(slice(None, None, 101))
    for policy in (gpt2.reference, gpt2.new_policy()):
        assert_scores_match(gpt2, policy, batch, model, tokenizer, gpt2_module.SLOTS)


@pytest.mark.pretrained
def test_the_reward_is_what_the_transformers_pipeline_says(gpt2):
    from transformers import pipeline

    classify = pipeline("text-classification", pretrained.SENTIMENT_MODEL, top_k=None, device="cpu")
    batch = gpt2.enumeration.batch.take(slice(None, None, 131))
    rewards = gpt2.reward(batch).tolist()
    for prompt, texts, row in zip(gpt2.prompts, gpt2.decode(batch), rewards, strict=True):
        answers = classify([f"{prompt} {text}." for text in texts])
        positive = [a["score"] for answer in answers for a in answer if a["label"] == "POSITIVE"]
        assert row == approx(positive, abs=1e-4)


@pytest.mark.parametrize("damage", ["[0.25, 0.", "[0.25]", "[0.25, NaN]", "null"])
def test_scores_are_cached_and_a_damaged_cache_is_redone(tmp_path, monkeypatch, damage):
    calls = []
    monkeypatch.setenv("COURSE_CACHE", str(tmp_path))
    monkeypatch.setattr(sentiment, "_classify", lambda texts: calls.append(texts) or [0.25, 0.5])
    for _ in range(2):
        assert sentiment.positive_probability(["a", "b"]) == [0.25, 0.5]
    assert len(calls) == 1
    next(tmp_path.iterdir()).write_text(damage)
    assert sentiment.positive_probability(["a", "b"]) == [0.25, 0.5]
    sentiment.positive_probability(["a", "c"])
    assert len(calls) == 3


def test_a_model_that_cannot_be_downloaded_gets_a_clear_message(tmp_path):
    offline = dict(os.environ, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    command = [sys.executable, "-m", "course_lib", "target", "--task", "gpt2"]
    ran = subprocess.run(command, env=offline, capture_output=True, encoding="utf-8")
    assert ran.returncode == 2 and "Traceback" not in ran.stderr
    assert "Could not load the model distilbert/distilgpt2" in ran.stderr
    assert "toy language need no model" in ran.stderr and "offline mode" in ran.stderr
    assert "Downloading" not in ran.stderr
