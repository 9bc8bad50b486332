"""A model that will not load is blamed on the true cause, and on no other."""

import errno
import json
import shutil
import time

import pytest
import torch

from course_lib.errors import InputError, ModelUnavailable, TrainingError
from course_lib.models import pretrained
from course_lib.worlds import save_pretrained, text_world
from tests import mock_hub
from tests.saved_models import loaded, saved_model

NAME = "someone/tiny"
CAUSES = {
    "name": "Check the spelling",
    "gate": "is gated",
    "token": "refused your token",
    "network": "The network",
    "server": "Try again later",
    "offline": "offline mode",
    "disk": "The disk",
    "architecture": "architecture",
    "damage": "damaged",
    "unknown": "not one that we can confirm",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """The hub's client reads HF_ENDPOINT and the like once, so its constants are set instead."""
    from huggingface_hub import constants

    with mock_hub.serving() as hub:
        hub.models[NAME], hub.cache = model, tmp_path / "cache"
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")  # a thread that asks for it
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
        monkeypatch.setitem(pretrained.MEGABYTES, NAME, 7)
        yield hub


def load(name=NAME):
    return pretrained.load(str(name), "AutoModelForCausalLM")


def refusal(name=NAME, blaming=None):
    with pytest.raises(ModelUnavailable) as refused:
        load(name)
    said = str(refused.value)
    ours = said.partition("The error was")[0].replace(str(name), "")
    blamed = [cause for cause, words in CAUSES.items() if words in ours]
    assert blamed == [blaming] * bool(blaming), said
    return said


def change_config(folder, file="config.json", **settings):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-50])


def test_a_download_is_announced_once_and_then_needs_no_hub(hub, model, capsys):
    assert torch.equal(load()[0].lm_head.weight, loaded(model)[0].lm_head.weight)
    assert capsys.readouterr().err.count("(7 MB, once)") == 1 and pretrained.is_cached(NAME)
    hub.troubles[""] = 500
    assert len(load()[1]) == 6 and "Downloading" not in capsys.readouterr().err


def test_finishing_a_download_does_not_announce_the_weights_again(hub, capsys):
    load()
    next(hub.cache.glob("*/snapshots/*/tokenizer.json")).unlink()
    hub.troubles["tokenizer.json"] = 503
    refusal(blaming="server")
    hub.troubles.clear()
    capsys.readouterr()
    assert len(load()[1]) == 6 and "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("state", "token", "cause", "advice"),
    [
        ("absent", "", "name", "private model gets the same answer, if it needs `hf auth login`"),
        ("private", "", "name", "private model gets the same answer, if it needs `hf auth login`"),
        ("absent", mock_hub.STRANGERS_TOKEN, "name", "your token cannot see it"),
        ("gated", "", "gate", f"huggingface.co/{NAME}, then run `hf auth login`"),
        ("gated", mock_hub.STRANGERS_TOKEN, "gate", "your token has no access"),
        ("public", mock_hub.EXPIRED_TOKEN, "token", "HF_TOKEN"),
    ],
)
def test_the_hub_refuses(hub, monkeypatch, capsys, state, token, cause, advice):
    monkeypatch.setenv("HF_TOKEN", token)
    if state == "absent":
        hub.models.clear()
    elif state != "public":
        getattr(hub, state).add(NAME)
    said = refusal(blaming=cause)
    assert advice in said and "hf_" not in said
    assert "Downloading" not in capsys.readouterr().err


def test_a_token_opens_a_gate(hub, monkeypatch):
    hub.gated.add(NAME)
    monkeypatch.setenv("HF_TOKEN", mock_hub.GOOD_TOKEN)
    assert load()[0].config.model_type == "llama"


@pytest.mark.parametrize(
    ("file", "trouble", "cause"),
    [
        ("", "portal", "network"),
        ("", 503, "server"),
        ("", 429, "server"),
        ("", 403, "unknown"),  # as a proxy says it, which is no sign of a gate
        ("model.safetensors", 503, "server"),
        ("model.safetensors", "cut", "network"),
    ],
)
def test_the_way_to_the_hub_fails(hub, capsys, file, trouble, cause):
    hub.troubles[file] = trouble
    said = refusal(blaming=cause)
    assert isinstance(trouble, str) or str(trouble) in said
    assert ("Downloading" in capsys.readouterr().err) == (trouble == "cut")


def test_nothing_answers(hub, capsys):
    hub.shutdown()
    hub.server_close()
    assert "127.0.0.1" in refusal(blaming="network")
    assert "Downloading" not in capsys.readouterr().err


def test_offline_mode(hub, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refusal(blaming="offline")
    assert "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        RuntimeError("Data processing error: I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk(hub, monkeypatch, error):
    from huggingface_hub import file_download

    def fetch(url, *more, whole=file_download.http_get, **options):
        if url.endswith(".safetensors"):
            raise error
        return whole(url, *more, **options)

    monkeypatch.setattr(file_download, "http_get", fetch)
    monkeypatch.setattr("course_lib.models.model_hub.ON_WINDOWS", False)  # 28 is Unix's number
    assert f"{hub.cache} is full" in refusal(blaming="disk")


def test_a_cache_that_cannot_be_written(hub, capsys):
    hub.cache.write_text("a file, since root may write to any folder")
    assert str(hub.cache) in refusal(blaming="disk")
    assert "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_file_is_named_and_the_advice_mends_it(hub, model, file):
    load()
    cut_short(next(hub.cache.glob(f"*/snapshots/*/{file}")))
    said = refusal(blaming="damage")
    assert file in said
    shutil.rmtree(said.partition("Delete ")[2].partition(" to download")[0])
    assert len(load()[1]) == 6
    cut_short(model / file)
    assert "Delete" not in refusal(model, blaming="damage")  # it may be the only copy


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "novel"}, "novel, is unknown to transformers"),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "never runs"),
        ({"model_type": "t5"}, "is an encoder-decoder"),
        ({"model_type": "bart"}, "is an encoder-decoder"),
        ({"model_type": "vit"}, "not one that transformers can load as a causal"),
        ({"model_type": None}, "no model_type"),
    ],
)
def test_an_architecture_is_refused_before_its_weights_are_fetched(
    hub, model, capsys, settings, words
):
    change_config(model, **settings)
    for name in (model, NAME, NAME):  # the last finds the config in the cache
        assert words in refusal(name, blaming="architecture")
    assert hub.downloads == ["config.json"] and "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"num_hidden_layers": 3}, "lack 9 of"), ({"intermediate_size": 8}, "wrong shape for 6 of")],
)
def test_weights_are_never_filled_in_at_random(model, settings, words):
    change_config(model, **settings)
    assert words in refusal(model, blaming="architecture")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no weights"),
        ("tokenizer*", "tokenizer's files are missing"),
    ],
)
def test_a_missing_file(hub, model, files, words):
    for path in model.glob(files):
        path.unlink()
    assert words in refusal(model) and words in refusal(NAME)


def test_weights_in_several_files(hub, model, original):
    (model / "model.safetensors").unlink()
    loaded(original)[0].save_pretrained(model, max_shard_size="8KB")
    shard = min(model.glob("model-*"))
    hub.troubles[shard.name] = 503
    refusal(blaming="server")
    hub.troubles.clear()
    assert torch.equal(load()[0].lm_head.weight, loaded(original)[0].lm_head.weight)
    shard.unlink()
    assert f"missing: {shard.name}" in refusal(model)


def test_a_clone_without_its_large_files(model):
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(model)


def test_an_unexplained_error_is_shown(hub, model):
    change_config(model, hidden_act="no-such-function")
    for name in (model, NAME):
        assert "no-such-function" in refusal(name, blaming="unknown")
    hub.troubles[""] = 503  # by now it is all in the cache, so this is beside the point
    assert "no-such-function" in refusal(blaming="unknown")


def test_a_tokenizer_that_needs_its_own_code(hub, model):
    own = {"auto_map": {"AutoTokenizer": ["own.Words", None]}, "tokenizer_class": "Words"}
    change_config(model, "tokenizer_config.json", **own)
    for name in (model, NAME):
        assert "never runs" in refusal(name)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        RuntimeError("unable to mmap 9 bytes from file <weights>: Cannot allocate memory (12)"),
    ],
)
def test_running_out_of_memory_is_none_of_those(hub, model, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fail)
    for name in (model, NAME, NAME):
        with pytest.raises(TrainingError, match=r"Out of memory.*the size of the model"):
            load(name)


def test_weights_that_give_nan_are_not_said_to_read_ahead(model):
    network = loaded(model)[0].requires_grad_(False)
    network.model.norm.weight[0] = torch.nan
    network.save_pretrained(model)
    with pytest.raises(InputError, match="NaN"):
        text_world(["a"], model=model)


def test_saving_to_a_full_disk(model, tmp_path, monkeypatch):
    from safetensors import SafetensorError

    def fail(*_, **__):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    policy = text_world(["a"], model=model).new_policy()
    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", fail)
    monkeypatch.setattr("course_lib.models.model_hub.ON_WINDOWS", False)
    with pytest.raises(InputError, match="No space left"):
        save_pretrained(tmp_path / "tuned", policy)
    assert list(tmp_path.iterdir()) == [model]
