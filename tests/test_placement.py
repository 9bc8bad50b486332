"""Where tensors live, in what precision and in how many shapes. None of it needs a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from course_lib.exact import EstimatedTarget
from course_lib.gpu_check.worlds import Kind
from course_lib.hardware import full_precision, padding
from course_lib.models.untrained import Untrained
from course_lib.routes import PPO
from course_lib.training import Run
from tests.tiny_networks import every_model_output, perturbed, tiny_free_world, tiny_gpt2_world
from tools.mock_gpu import DEVICE, mock_gpu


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
    "make",
    [
        lambda device: tiny_gpt2_world(device=device),
        lambda device: tiny_free_world(device=device),
        lambda device: tiny_free_world("all", device=device),
        lambda device: tiny_free_world(max_tokens=1, device=device),
        lambda device: tiny_free_world(max_tokens=12, device=device),
    ],
)
def test_a_gpus_padding_changes_no_sample_score_or_gradient(make):
    expected = every_model_output(make("cpu"))
    with mock_gpu():
        found = [output.cpu() for output in every_model_output(make(DEVICE))]
    for mine, theirs in zip(found, expected, strict=True):
        assert torch.allclose(mine, theirs, atol=1e-4)


@given(st.integers(0, 5000))
def test_padding_repeats_the_last_and_at_most_doubles(size):
    indices = padding.padded(torch.arange(size), DEVICE).tolist()
    assert indices == [min(i, size - 1) for i in range(len(indices))]
    assert size <= len(indices) <= max(8, 2 * size)
    assert len(padding.padded(torch.arange(size), torch.device("cpu"))) == size


@pytest.mark.parametrize("kind", [Kind(1, 64, (5, 6, 3, 6)), Kind(1, 8)], ids=["counted", "free"])
def test_a_gpu_soon_stops_meeting_new_shapes(monkeypatch, kind):
    def new_shapes():
        with mock_gpu() as gpu:
            world = kind.world(Untrained(small=True), DEVICE)
            run = Run(PPO(kind.group, epochs=1), world, steps=20, checkpoints=1)
            counts = []
            for _ in range(5):
                run.advance(2, seconds=0)
                counts.append(len(gpu.shapes))
            return counts[-1] - counts[1]

    assert new_shapes() == 0
    monkeypatch.setattr(padding, "UNPADDED", ("cpu", DEVICE.type))
    assert new_shapes() > 50
