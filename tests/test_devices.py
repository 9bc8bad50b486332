import pytest
import torch
from pytest import approx

from course_lib.errors import InputError, TrainingError
from course_lib.exact import EstimatedTarget
from course_lib.hardware import budget, full_precision, peak_memory
from course_lib.hardware.devices import choose_device
from course_lib.routes import RLOO
from course_lib.training import Run
from course_lib.worlds.network import vocabulary
from tests.tiny_networks import every_model_output, perturbed, tiny_free_world, tiny_gpt2_world


@pytest.fixture
def machine(monkeypatch):
    def pretend(cuda=0, mps=False, **variables):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        for name in ("COURSE_DEVICE", "COURSE_BUDGET"):
            monkeypatch.setenv(name, variables.get(name, ""))

    return pretend


@pytest.mark.parametrize(
    ("settings", "device", "name"),
    [
        ({"cuda": 2, "mps": True}, "cuda:0", "gpu"),
        ({"mps": True}, "mps", "gpu"),
        ({}, "cpu", "laptop"),
        ({"cuda": 2, "COURSE_DEVICE": "cuda:1"}, "cuda:1", "gpu"),
        ({"cuda": 1, "COURSE_DEVICE": " CPU"}, "cpu", "laptop"),
        ({"cuda": 1, "COURSE_BUDGET": "quick"}, "cuda:0", "quick"),
    ],
)
def test_the_device_and_the_budget_are_chosen_in_order(machine, settings, device, name):
    machine(**settings)
    assert (str(choose_device()), budget().name) == (device, name)
    assert budget().pick(quick="quick", laptop="laptop", gpu="gpu") == name
    assert budget().pick(quick=1, laptop=2) == (1 if name == "quick" else 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"COURSE_DEVICE": "cuda"}, "finds only cpu"),
        ({"COURSE_DEVICE": "tpu"}, "must be cpu, mps, cuda"),
        ({"COURSE_BUDGET": "fast"}, "must be quick, laptop or gpu"),
    ],
)
def test_a_bad_setting_is_named(machine, settings, message):
    machine(**settings)
    with pytest.raises(InputError, match=message):
        budget()


@pytest.mark.parametrize("plain", ["0", "1"])
@pytest.mark.parametrize(
    "make", [tiny_gpt2_world, tiny_free_world, lambda: tiny_free_world("all", mixed=True)]
)
def test_no_tensor_is_made_on_the_default_device(monkeypatch, make, plain):
    monkeypatch.setenv("COURSE_PLAIN", plain)
    expected, world = every_model_output(make()), make()
    with torch.device("meta"):
        found = every_model_output(world)
    assert all(map(torch.equal, found, expected))


def test_mixed_precision_trains_roughly_and_measures_in_float32():
    exact, mixed = tiny_free_world("all"), tiny_free_world("all", mixed=True)
    fresh = mixed.new_policy()
    batch = fresh.sample(mixed.prompts, 16)
    assert torch.allclose(fresh.logp(batch), mixed.reference.logp(batch), atol=1e-6)
    true = exact.reference.logp(exact.encode(mixed.prompts, mixed.decode(batch)))
    assert 1e-4 < (mixed.reference.logp(batch) - true).abs().max() < 0.1
    with full_precision():
        assert (mixed.reference.logp(batch) - true).abs().max() < 1e-5
    measured = [
        EstimatedTarget(world, 0.25, samples=50).measure(perturbed(world.new_policy(), 0.05))
        for world in (exact, mixed)
    ]
    assert measured[0].kl_to_target == approx(measured[1].kl_to_target, abs=1e-5)


@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("CUDA")),
        lambda: (_ for _ in ()).throw(RuntimeError("MPS backend out of memory")),
    ],
)
def test_running_out_of_memory_names_what_to_lower(monkeypatch, fail):
    run = Run(RLOO(), tiny_free_world())
    monkeypatch.setattr(vocabulary, "softmax", lambda *_: fail())
    with pytest.raises(TrainingError, match=r"Out of memory\. Lower group.*trained_blocks"):
        run.train(progress=False)


def test_another_error_is_not_blamed_on_memory(monkeypatch):
    run = Run(RLOO(), tiny_free_world())
    monkeypatch.setattr(vocabulary, "softmax", lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="must match"):
        run.train(progress=False)


def test_peak_memory_counts_each_storage_once_and_only_while_it_lives():
    used, _unused = torch.zeros(1000), torch.zeros(9000)
    with peak_memory() as peak:
        for _ in range(5):
            doubled = used[:500] * 2
            doubled.view(2, -1).add_(1)
            del doubled
    assert peak.bytes == 4 * 1500
