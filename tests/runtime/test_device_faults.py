"""Faults that a device can have, injected on a CPU. Each costs speed at most."""

import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fake_gpu import Recorder, pipeline, run, trained_weights, with_room_for
from helpers import python, read_pngs, tiny_unet

import ddim_ext
from ddim_ext import ProbabilityFlowScheduler
from ddim_ext.core.tensors import to_device_async
from ddim_ext.evaluation import checkup
from ddim_ext.runtime import graphs
from ddim_ext.runtime.fast_path import FastPath
from ddim_ext.runtime.network import Network
from ddim_ext.samplers.base import Sampler


def images():
    pipe = pipeline(ProbabilityFlowScheduler())
    return [run(pipe, seed) for seed in range(5)]


@pytest.fixture(scope="module")
def plain():
    return images()


def fail(*_, **__):
    raise KeyError("an odd failure")


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [(graphs.Graphs, "_capture", fail), (Recorder, "replay", fail), (Recorder, "replay", lambda _: None)],
)
def test_a_graph_that_fails_or_differs_is_dropped(plain, recorded, monkeypatch, caplog, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    torch.testing.assert_close([images(), images()], [plain, plain])
    assert caplog.text.count("Going on without") == caplog.text.count("without CUDA graphs") == 1


@pytest.mark.parametrize(
    "compiler", [fail, lambda model, **_: fail, lambda model, **_: lambda sample, *others: model(-sample, *others)]
)
def test_a_compilation_that_fails_or_differs_is_dropped(plain, compiles, monkeypatch, caplog, compiler):
    monkeypatch.setattr(torch, "compile", compiler)
    torch.testing.assert_close(images(), plain)
    assert caplog.text.count("without compilation") == 1


def test_training_outlives_a_backward_pass_that_does_not_compile(checkpoint, image_folder, tmp_path, request, caplog):
    def compiler(model, **_):
        def forward(*inputs):
            output = model(*inputs)
            output.sample.register_hook(fail)
            return output

        return forward

    expected = trained_weights("train", checkpoint, image_folder, tmp_path / "plain", device="cpu")
    request.getfixturevalue("compiles")
    request.getfixturevalue("monkeypatch").setattr(torch, "compile", compiler)
    torch.testing.assert_close(
        trained_weights("train", checkpoint, image_folder, tmp_path / "b", device="cpu"), expected
    )
    assert "without compilation" in caplog.text


def test_one_switch_turns_graphs_and_compiling_off(plain, recorded, compiles, monkeypatch):
    monkeypatch.setenv("DDIM_EXT_EAGER", "1")
    torch.testing.assert_close(images(), plain)
    assert not recorded and not compiles


def test_a_failed_capture_puts_back_the_stream_the_generator_and_the_allocator(monkeypatch):
    cuda, modes = mock.MagicMock(), []
    cuda.graph.side_effect = lambda *_, **__: modes.append(torch.is_inference_mode_enabled()) or fail()
    cuda.device.return_value = nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", cuda.end_pool, raising=False)
    recordings = graphs.Graphs(torch.device("cpu"), 0)
    with torch.inference_mode():
        assert [recordings.run("", torch.neg, torch.ones(())) for _ in range(4)] == [-1] * 4
    assert modes == [False]
    generator = cuda.default_generators[0]
    cuda.set_stream.assert_called_once_with(cuda.current_stream())
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())
    cuda.end_pool.assert_called_once_with(cuda.current_device(), cuda.graph_pool_handle())


@pytest.mark.cuda
def test_cuda_is_usable_after_a_capture_that_waits_for_the_device():
    recordings, ones = graphs.Graphs(torch.device("cuda"), 0), torch.ones(2, device="cuda")
    for _ in range(3):
        assert recordings.run("", lambda values: values * values.sum().item(), ones).tolist() == [2, 2]
    assert recordings.has_failed and torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(2, device="cuda").isfinite().all() and hasattr(torch._C, "_cuda_endAllocateToPool")


def test_batch_sizes_that_take_turns_are_not_recorded_for_ever(recorded):
    recordings, chance = graphs.Graphs(torch.device("cpu"), 0), random.Random(0)
    for _ in range(2000):  # as a teacher's lead-in of any size, and then its two whole steps
        for size in [chance.randrange(1, 16)] * 4 + [128] * 2:
            recordings.run("call", torch.neg, torch.ones(size))
    assert len(recorded) == 8


def test_a_network_that_reads_from_the_host_is_never_recorded(recorded):
    blocks = {"down_block_types": ("SkipDownBlock2D",) * 2, "up_block_types": ("SkipUpBlock2D",) * 2}
    network = Network(tiny_unet(time_embedding_type="fourier", norm_num_groups=None, **blocks))
    for _ in range(8):
        network(torch.randn(1, 3, 8, 8), torch.tensor(50.0))
    assert network.is_tuned and not recorded


def test_the_users_own_precision_settings_reach_convolutions_afterwards():
    program = """
import torch
from ddim_ext.runtime.precision import exact_float32
cudnn = torch.backends.cudnn
def responses():
    seen = []
    for cudnn.fp32_precision in ("ieee", "tf32", "none"):
        seen.append(cudnn.conv.fp32_precision)
    return seen
for choice in (None, "tf32", "none"):
    if choice:
        cudnn.conv.fp32_precision = choice
    before = responses()
    with exact_float32(True), exact_float32(True):
        assert cudnn.conv.fp32_precision == "ieee"
    assert cudnn.fp32_precision == "none" and responses() == before
"""
    assert (finished := python("-c", program)).returncode == 0, finished.stderr


@pytest.mark.parametrize("message", ["MPS backend out of memory", "DefaultCPUAllocator: can't allocate memory"])
def test_any_devices_full_memory_halves_the_batch(checkpoint, tmp_path, monkeypatch, message):
    with_room_for(2, monkeypatch, FastPath, "_forward", 1, RuntimeError(message))
    ddim_ext.sample(checkpoint, 5, tmp_path, num_inference_steps=1)
    assert len(read_pngs(tmp_path)) == 5


def test_mps_gets_no_float64_and_the_writer_none_of_its_tensors(checkpoint, tmp_path, monkeypatch):
    with mock.patch.object(torch.Tensor, "to", lambda values, *_, **__: values):
        assert to_device_async(torch.ones(1).double(), torch.device("mps")).dtype == torch.float32
    on_mps = SimpleNamespace(is_cuda=False, cpu=lambda: torch.ones(1, 3, 8, 8))
    monkeypatch.setattr(Sampler, "images", lambda *_: [([0], on_mps)])
    ddim_ext.sample(checkpoint, 1, tmp_path)
    assert (read_pngs(tmp_path) == 255).all()


def test_the_doctor_reports_each_path_and_each_failure(recorded, monkeypatch):
    monkeypatch.setattr(checkup, "UNet2DModel", lambda *_, **__: tiny_unet())
    monkeypatch.setattr(checkup, "_BATCH", 1)
    monkeypatch.setattr(torch, "compile", fail)
    result = ddim_ext.doctor(device="cpu")
    found = {row["path"].rpartition(", ")[0]: row["result"] for row in result.paths}
    assert found.pop("compiled, in a CUDA graph") == "failed: 'an odd failure'"
    assert {*found.values()} == {"agrees"} and {"tuned twin", "CUDA graph"} <= found.keys()
    assert len(recorded) == 2 and torch.__version__ in str(result)
