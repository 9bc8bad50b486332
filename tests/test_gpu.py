"""Checks for a GPU. They need only torch, transformers and pytest, and download nothing:

python -m pytest -c /dev/null --noconftest tests/test_gpu.py

Without a GPU they run on PyTorch's lazy device, which also refuses to mix with the CPU's tensors.
"""

import pytest
import torch

from course_lib.exact import EstimatedTarget
from course_lib.hardware import full_precision
from course_lib.hardware.devices import has_bfloat16
from course_lib.routes import PPO, RLOO
from course_lib.training import Run
from course_lib.worlds.network import attention
from tests.tiny_networks import FREE_ROUTES, every_model_output, tiny_free_world, tiny_gpt2_world

GPUS = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


@pytest.fixture(params=GPUS or [None])
def gpu(request):
    return request.param or pytest.skip("There is no GPU here.")


@pytest.fixture(scope="module", params=GPUS or ["lazy"])
def device(request):
    if request.param == "lazy":
        pytest.importorskip("torch._lazy.ts_backend").init()
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "lazy":
            patch.setattr(attention, "scaled_dot_product_attention", attention_by_way_of_the_cpu)
        yield request.param


def attention_by_way_of_the_cpu(*tensors, **options):
    """The lazy device has no kernel for it."""
    assert len({tensor.device for tensor in tensors}) == 1
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*(tensor.cpu() for tensor in tensors), **options).to(tensors[0].device)


@pytest.mark.parametrize(
    ("make", "blocks"), [(tiny_gpt2_world, 1), (tiny_free_world, 1), (tiny_free_world, "all")]
)
def test_samples_scores_and_gradients_are_those_of_the_cpu(device, make, blocks):
    here, there = (every_model_output(make(blocks, device=where)) for where in ("cpu", device))
    for mine, theirs in zip(here, there, strict=True):
        assert torch.allclose(mine, theirs.cpu(), atol=1e-3)


@pytest.mark.parametrize("name", FREE_ROUTES)
def test_every_route_trains_in_mixed_precision(gpu, name):
    world = tiny_free_world("all", device=gpu, mixed=has_bfloat16(torch.device(gpu)))
    target = EstimatedTarget(world, 0.25, samples=1000, reference_samples=1000)
    teacher = Run(RLOO(32), world).train(progress=False).policy if name == "distill" else None
    run = Run(FREE_ROUTES[name](teacher), world, measured_against=target).train(progress=False)
    assert run.latest.reward > run.history[0].reward + 0.05
    assert all(weight.device.type == gpu for weight in run.policy.parameters())


def test_distances_are_measured_in_float32(gpu):
    texts = [["ab.", "c", "bbb"]]
    worlds = tiny_free_world("all"), tiny_free_world("all", device=gpu, mixed=True)
    with full_precision():
        here, there = (world.reference.logp(world.encode(["bca"], texts)) for world in worlds)
    assert torch.allclose(here, there, atol=1e-4)


def test_a_run_saved_on_a_gpu_goes_on_on_the_cpu(gpu, tmp_path):
    first, second = (Run(PPO(8), tiny_gpt2_world(device=d), steps=4) for d in (gpu, "cpu"))
    first.advance(2)
    first.save(tmp_path / "run.pt")
    ends = [run.train().latest for run in (first, second.restore(tmp_path / "run.pt"))]
    assert ends[0].kl_to_target == pytest.approx(ends[1].kl_to_target, abs=1e-2)
