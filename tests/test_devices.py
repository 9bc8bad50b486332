"""Choosing the device and the budget, on made-up machines; and the self-test, on faulty devices."""

import json
import warnings
from importlib import metadata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from course_lib import nvidia
from course_lib.errors import InputError, Notice
from course_lib.hardware import budget, budgets, devices, free_memory, kernel, self_test
from course_lib.hardware.devices import CPU, Survey
from tools.mock_gpu import DEVICE, MockGPU, mock_gpu

aten = torch.ops.aten
TWO_CORES = Survey("", 16, 0.15)
# Free GiB and TFLOP/s, of about the size that such machines have. None was measured.
CARD_4GB, SLOW_8GB, FAST_8GB = Survey("", 3.3, 2.5), Survey("", 7.2, 6), Survey("", 7.2, 24)
T4, LARGE, MAC_8GB = Survey("", 14.6, 4), Survey("", 78, 120), Survey("", 2.2, 1.3)
OLD_CARD = Survey("it raised AcceleratorError: no kernel image is available", 0, 0)


def pretend(patch, found, **variables):
    surveys = {torch.device(name): survey for name, survey in found.items()}
    cards = sum(device.type == "cuda" for device in surveys)
    patch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    patch.setattr(torch.cuda, "device_count", lambda: cards)
    patch.setattr(torch.backends.mps, "is_available", lambda: "mps" in found)
    for module in (devices, budgets):
        patch.setattr(module, "survey", (surveys | {CPU: TWO_CORES}).__getitem__)
    patch.setattr(free_memory, "free_gib", lambda device: devices.survey(device).free_gib)
    patch.setattr(kernel, "_gpus", set())
    for name in ("COURSE_DEVICE", "COURSE_BUDGET"):
        patch.setenv(name, variables.get(name, ""))
    devices._notify_once.cache_clear()


def chosen():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        plan, again = budget(), budget()
    assert plan == again
    return plan.device, plan.name, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("found", "variables", "device", "name", "notice"),
    [
        ({}, {}, "cpu", "laptop", None),
        ({"cuda:0": CARD_4GB}, {}, "cuda:0", "laptop", None),
        ({"cuda:0": SLOW_8GB}, {}, "cuda:0", "laptop", None),
        ({"cuda:0": FAST_8GB}, {}, "cuda:0", "gpu", None),
        ({"cuda:0": T4}, {}, "cuda:0", "laptop", None),
        ({"mps": MAC_8GB}, {}, "mps", "laptop", None),
        ({"cuda:0": LARGE, "mps": MAC_8GB}, {}, "cuda:0", "gpu", None),
        ({"cuda:0": Survey("", 5, 120)}, {}, "cuda:0", "laptop", None),
        ({"cuda:0": Survey("", 1.6, 120)}, {}, "cpu", "laptop", "1.6 GiB free"),
        ({"mps": Survey("", 5, 0.1)}, {}, "cpu", "laptop", "no quicker than the CPU"),
        ({"cuda:0": OLD_CARD}, {}, "cpu", "laptop", "failed its self-test (it raised Accel"),
        ({"cuda:0": OLD_CARD, "cuda:1": T4}, {}, "cuda:1", "laptop", None),
        ({"cuda:0": OLD_CARD}, {"COURSE_DEVICE": "cuda"}, "cuda:0", "laptop", "although it failed"),
        ({"cuda:0": T4, "cuda:1": LARGE}, {"COURSE_DEVICE": "cuda:1"}, "cuda:1", "gpu", None),
        ({"cuda:0": OLD_CARD}, {"COURSE_DEVICE": " CPU"}, "cpu", "laptop", None),
        ({"cuda:0": LARGE}, {"COURSE_BUDGET": "quick"}, "cuda:0", "quick", None),
        ({"cuda:0": T4}, {"COURSE_BUDGET": "gpu"}, "cuda:0", "gpu", None),
    ],
)
def test_what_each_machine_gets(monkeypatch, found, variables, device, name, notice):
    pretend(monkeypatch, found, **variables)
    *plan, notices = chosen()
    assert plan == [device, name] and len(notices) == (notice is not None)
    assert all(notice in text and "\n" not in text for text in notices)
    assert budget().pick(quick="quick", laptop="laptop", gpu="gpu") == name
    assert budget().pick(quick=1, laptop=2) == (1 if name == "quick" else 2)


@given(st.floats(0, 20), st.floats(0, 40), st.floats(0, 5), st.floats(0, 10))
def test_a_better_card_never_gets_less(free, rate, more_free, more_rate):
    ranks = []
    for card in (Survey("", free, rate), Survey("", free + more_free, rate + more_rate)):
        with pytest.MonkeyPatch.context() as patch:
            pretend(patch, {"cuda:0": card})
            device, name, _ = chosen()
        ranks.append((device != "cpu") + (name == "gpu"))
        assert device == "cpu" or card.free_gib >= devices.NEEDED_GIB[name]
    assert ranks[0] <= ranks[1]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"COURSE_DEVICE": "cuda"}, "finds only cpu"),
        ({"COURSE_DEVICE": "tpu"}, "must be cpu, mps, cuda"),
        ({"COURSE_BUDGET": "fast"}, "must be quick, laptop or gpu"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, variables, message):
    pretend(monkeypatch, {}, **variables)
    with pytest.raises(InputError, match=message):
        budget()


def test_a_card_whose_driver_fails_on_any_question_is_a_fault_and_no_crash(monkeypatch):
    monkeypatch.setattr(devices, "fault_of", lambda *_: "it raised")
    monkeypatch.setattr(torch.cuda, "get_device_capability", no_kernel)
    assert devices.survey.__wrapped__(torch.device("cuda:0")).fault == "it raised"


def test_after_a_cell_only_the_chosen_gpu_hands_its_cache_back(monkeypatch):
    emptied = []
    for module in (torch.cuda, torch.mps):
        monkeypatch.setattr(module, "empty_cache", lambda module=module: emptied.append(module))
    for asked in ("cpu", ""):
        pretend(monkeypatch, {"mps": MAC_8GB}, COURSE_DEVICE=asked)
        budget()
        kernel._tidy(None)
    assert emptied == [torch.mps]


def test_a_mac_is_never_given_bfloat16():
    assert not devices.has_bfloat16(torch.device("mps"))


def doctor(course):
    status, out, _ = course("doctor --json")
    assert status == 0
    return {check["name"]: check for check in json.loads(out)["checks"]}


def test_doctor_says_what_was_chosen_why_and_how_to_change_it(monkeypatch, course):
    pretend(monkeypatch, {"cuda:0": T4})
    found = doctor(course)
    assert found["budget"]["detail"] == "laptop" and "COURSE_BUDGET" in found["budget"]["mend"]
    assert "14.6 GiB free and ran at 4.0 TFLOP/s" in found["budget"]["why"]
    assert "self-test" in found["device"]["why"] and "COURSE_DEVICE" in found["device"]["mend"]
    assert "card" not in found and found["memory"]["status"] == "ok"
    pretend(monkeypatch, {"cuda:0": CARD_4GB}, COURSE_BUDGET="gpu")
    assert doctor(course)["memory"]["status"] == "note"


@pytest.mark.parametrize(
    ("card", "built_for", "found", "words"),
    [
        (nvidia.Card("RTX 3060", (590,), (8, 6)), None, {}, "built without CUDA"),
        (nvidia.Card("RTX 3060", (535,), (8, 6)), "13.0", {}, "update NVIDIA's driver"),
        (nvidia.Card("GTX 1080", (580,), (6, 1)), "13.0", {"cuda:0": OLD_CARD}, "capability 6.1"),
        (nvidia.Card("RTX 3060", (590,), (8, 6)), "13.0", {}, "cause is unknown"),
    ],
)
def test_doctor_warns_of_a_card_that_torch_cannot_use(
    monkeypatch, course, card, built_for, found, words
):
    pretend(monkeypatch, found)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia, "cards", lambda: [card])
    monkeypatch.setattr(torch.version, "cuda", built_for)
    warning = doctor(course)["card"]
    assert warning["status"] == "note" and card.name in warning["detail"]
    assert words in warning["why"] + warning["mend"]


@pytest.mark.parametrize(("host", "status"), [({}, 1), ({"google-colab": "1.0.0"}, 0)])
def test_doctor_leaves_colabs_older_packages_alone(monkeypatch, course, host, status):
    versions, installed = {"ipykernel": "6.17.1"} | host, metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: versions.get(name) or installed(name))
    found, out, _ = course("doctor --json")
    assert found == status and ("Delete .venv" in out) == bool(status)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_a_sound_device_passes_and_the_random_stream_is_left_alone(precision):
    before = torch.get_rng_state()
    with mock_gpu(), torch.no_grad():
        assert self_test.fault_of(DEVICE, precision) == ""
    with torch.inference_mode():
        assert self_test.fault_of(CPU, precision) == ""
    assert torch.equal(torch.get_rng_state(), before)


def no_kernel(_):
    raise RuntimeError("no kernel image is available\nfor execution on the device")


@pytest.mark.parametrize(
    ("operation", "spoil", "fault"),
    [
        (aten.gelu.default, lambda x: x * 1.05, "its forward pass differs"),
        (aten.gelu.default, lambda x: x * torch.nan, "its forward pass differs"),
        (aten.gelu_backward.default, lambda x: x * 1.05, "its backward pass differs"),
        (aten.cumsum.default, lambda x: x * 0.99, "its samples differ"),
        (aten.mm.default, no_kernel, "it raised RuntimeError: no kernel image is available"),
    ],
)
def test_a_faulty_kernel_is_found(monkeypatch, operation, spoil, fault):
    sound = MockGPU.__torch_dispatch__

    def faulty(gpu, func, types, args=(), kwargs=None):
        result = sound(gpu, func, types, args, kwargs)
        if func is operation and result.device == DEVICE:
            result.held.copy_(spoil(result.held))
        return result

    monkeypatch.setattr(MockGPU, "__torch_dispatch__", faulty)
    with mock_gpu():
        found = self_test.fault_of(DEVICE, torch.float32)
    assert found.startswith(fault) and "\n" not in found


def test_a_mask_that_leaks_only_in_bfloat16_is_found(monkeypatch):
    """As pytorch#195910 reports: the mask is applied once for each four positions."""
    sound = torch.nn.functional.scaled_dot_product_attention

    def leaky(query, key, value, mask, is_causal):
        if is_causal and query.dtype == torch.bfloat16:
            block = torch.arange(query.shape[-2]) // 4
            return sound(query, key, value, (block <= block[:, None]).to(query.device))
        return sound(query, key, value, mask, is_causal=is_causal)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", leaky)
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: True)
    with mock_gpu():
        assert self_test.fault_of(DEVICE, torch.float32) == ""
        found = devices.survey.__wrapped__(DEVICE)
    assert found.fault == "its attention sees later tokens in bfloat16"
