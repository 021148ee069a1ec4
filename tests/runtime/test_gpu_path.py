"""The CUDA path. Without a GPU, graphs are recorded and replayed operator by operator, as a GPU would."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from accelerate import PartialState
from diffusers import DDIMScheduler
from fake_gpu import Recorder, pipeline, run, trained_weights, with_room_for
from helpers import read_pngs, rmse, tiny_unet
from safetensors.torch import load_file

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler, ProbabilityFlowScheduler
from ddim_ext.evaluation.features import Dinov2
from ddim_ext.runtime import compiling, devices, graphs
from ddim_ext.runtime import network as runtime
from ddim_ext.runtime.fast_path import FastPath
from ddim_ext.training import loop
from ddim_ext.training.denoising import Denoising
from ddim_ext.training.halving import Halving
from ddim_ext.training.trajectory import Trajectory

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def schedulers():
    pipe = GeneralizedDDIMPipeline(tiny_unet(num_class_embeds=3), ProbabilityFlowScheduler(beta_end=0.005))
    return {
        "ode": pipe.scheduler,
        "heun": ProbabilityFlowScheduler(solver="heun", beta_end=0.005),
        "ddim": GeneralizedDDIMScheduler(thresholding=True, beta_end=0.005),
        "ddpm": GeneralizedDDIMScheduler(eta=1, beta_end=0.005),
        "calibrated": ddim_ext.calibrate(pipe, 3, max_network_calls=1200),
        "stock": DDIMScheduler(beta_end=0.005),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["ode", "heun", "ddim", "ddpm", "calibrated", "stock"])
def test_replayed_runs_give_the_plain_loops_images(schedulers, name, device, request):
    runs = [(seed, 1 if seed == 4 else 2) for seed in range(7)]
    expected = [run(pipeline(schedulers[name]), *each) for each in runs]
    recorded, pipe = request.getfixturevalue("recorded"), pipeline(schedulers[name], device)
    found = [run(pipe, *each) for each in runs]
    torch.testing.assert_close([each.cpu() for each in found], expected, atol=1e-3, rtol=0)
    # One call at each batch size and, for a scheduler of ours, the whole loop at the size that repeats.
    assert len(recorded) == (2 if name == "stock" else 3)


@pytest.mark.parametrize("name", ["ode", "heun", "ddim", "ddpm", "calibrated"])
def test_the_recorded_loop_needs_nothing_from_the_host(schedulers, name, recorded, monkeypatch):
    monkeypatch.setattr(GeneralizedDDIMPipeline, "checked_network", lambda pipe: pipe.network)
    pipe = pipeline(schedulers[name], "meta", "bf16")
    monkeypatch.setattr(Recorder, "replay", lambda _: None)
    for seed in range(4):
        assert run(pipe, seed).is_meta  # reading a value from this device is an error
    call, whole = recorded
    assert len(whole.operators) > 3 * len(call.operators) and not whole.copies_from_the_host()


def test_a_graph_never_outlives_what_it_recorded(recorded, monkeypatch):
    pipe, images = pipeline(ProbabilityFlowScheduler()), torch.rand(2, 3, 8, 8)
    calls = []
    changes = [
        lambda: None,
        lambda: setattr(pipe, "scheduler", ProbabilityFlowScheduler(solver="euler")),
        lambda: pipe.scheduler.register_to_config(timestep_spacing="trailing"),
        lambda: setattr(pipe.scheduler.config, "clip_sample", True),
        lambda: pipe.unet.conv_out.bias.data.add_(1),
        lambda: pipe.unet.mid_block.register_forward_hook(lambda *_: calls.append(1)),
    ]
    for change in changes:
        change()
        for _ in range(3):
            found = run(pipe, 0), run(pipe, 0, steps=2), pipe.invert(images, 3, 0)
        with monkeypatch.context() as plainly:
            plainly.setattr(graphs, "GRAPH_DEVICES", ())
            plain = GeneralizedDDIMPipeline(pipe.unet, pipe.scheduler)
            plain.precision = "fp32"
            torch.testing.assert_close(found, (run(plain, 0), run(plain, 0, steps=2), plain.invert(images, 3, 0)))
    assert recorded and len(calls) == 4 * (3 + 2 + 3)


def test_moving_a_pipeline_frees_its_graphs_at_once(recorded):
    pipe = pipeline(ProbabilityFlowScheduler())
    for seed in range(4):
        run(pipe, seed)
    gc.disable()
    try:
        network = weakref.ref(pipe.network)
        pipe.to("cpu")
        assert recorded and network() is None
    finally:
        gc.enable()


def test_a_compiled_network_is_traced_once_and_never_inside_a_graph(request):
    expected = run(pipeline(ProbabilityFlowScheduler()), 4)
    compiles, recorded = map(request.getfixturevalue, ("compiles", "recorded"))
    pipe = pipeline(ProbabilityFlowScheduler())
    for seed in range(4):
        with torch.inference_mode(seed == 2):
            run(pipe, seed)
    torch.testing.assert_close(run(pipe, 4), expected, atol=1e-3, rtol=0)
    assert len(compiles) == 1 and len(recorded) == 2


@pytest.mark.parametrize("name", ["denoising", "halving", "trajectory"])
def test_no_training_loss_reads_from_the_device(name):
    unet, student = tiny_unet().to("meta"), GeneralizedDDIMScheduler(num_train_timesteps=8, distilled_steps=2)
    modes = []

    def teacher(sample, timesteps, _=None):
        modes.append(torch.is_inference_mode_enabled())
        return sample

    objective = {
        "denoising": Denoising(None, student),
        "halving": Halving(None, teacher, student, GeneralizedDDIMScheduler(num_train_timesteps=16)),
        "trajectory": Trajectory(None, student),
    }[name]
    images = torch.empty(2, 3, 8, 8, device="meta")
    batch = {
        "clean": images,
        "noise": images,
        "states": torch.stack([images] * 2, 1),
        "uniform": torch.tensor([0, 0.9]),
    }
    objective.loss(lambda sample, t, _=None: unet(sample, t.to("meta")).sample, batch).backward()
    assert unet.conv_in.weight.grad.is_meta and all(modes) and bool(modes) == (name == "halving")


@pytest.mark.parametrize("job", ["train", "distill"])
def test_compiled_training_gives_the_plain_weights(job, checkpoint, image_folder, tmp_path, request):
    expected = trained_weights(job, checkpoint, image_folder, tmp_path / "plain", device="cpu")
    compiles = request.getfixturevalue("compiles")
    request.getfixturevalue("monkeypatch").setattr(FastPath, "_repays_compiling", lambda _: False)
    found = trained_weights(job, checkpoint, image_folder, tmp_path / "compiled", device="cpu")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert len(compiles) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("job", ["train", "distill"])
def test_cuda_training_moves_the_weights_as_the_cpus_does(job, checkpoint, image_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(compiling._BREAK_EVEN, "cuda", 0)
    start = load_file(f"{checkpoint}/unet/diffusion_pytorch_model.safetensors")
    ends = [
        trained_weights(job, checkpoint, image_folder, tmp_path / device, device=device, mixed_precision=precision)
        for device, precision in (("cpu", "no"), ("cuda", "auto"))
    ]
    moves = [torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in ends]
    assert torch.cosine_similarity(*moves, dim=0) > 0.8


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.03)])
def test_cuda_compiled_and_replayed_matches_the_cpu(precision, tolerance):
    scheduler = ProbabilityFlowScheduler(beta_end=0.005)
    pipe = pipeline(scheduler, "cuda", precision)
    pipe.network.expect(10**12)
    for seed in range(5):
        assert rmse(run(pipe, seed).cpu(), run(pipeline(scheduler), seed)) < tolerance


@pytest.mark.cuda
def test_cuda_writes_the_cpus_files(checkpoint, tmp_path):
    for device in ("cpu", "cuda"):
        ddim_ext.sample(checkpoint, 21, tmp_path / device, batch_size=4, precision="fp32", device=device)
    assert abs(read_pngs(tmp_path / "cuda") - read_pngs(tmp_path / "cpu")).max() <= 1


def test_the_default_batch_follows_the_devices_memory(monkeypatch):
    def batch_size(gigabytes, side):
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes << 30)
        )
        return devices.default_batch_size(torch.device("cuda"), (3, side, side))

    assert [batch_size(8, 32), batch_size(80, 32), batch_size(8, 256), batch_size(8, 2048)] == [256, 1024, 4, 1]


def test_sampling_shrinks_its_batch_when_memory_runs_out(checkpoint, tmp_path, monkeypatch):
    options = {"num_images": 5, "num_inference_steps": 3, "precision": "fp32", "eta": 0.5}
    ddim_ext.sample(checkpoint, **options, output_dir=tmp_path / "roomy")
    with_room_for(1, monkeypatch, FastPath, "_forward", 1)
    ddim_ext.sample(checkpoint, **options, output_dir=tmp_path / "tight")
    assert abs(read_pngs(tmp_path / "tight") - read_pngs(tmp_path / "roomy")).max() <= 1
    with_room_for(0, monkeypatch, FastPath, "_forward", 1)
    with pytest.raises(MemoryError, match="one image does not fit"):
        ddim_ext.sample(checkpoint, **options, output_dir=tmp_path / "full")


def test_features_shrink_their_batch_when_memory_runs_out(dinov2, monkeypatch):
    extractor, images = Dinov2(dinov2["feature_model"], torch.device("cpu")), torch.randint(256, (5, 3, 8, 8)).byte()
    expected = extractor(images)
    with_room_for(2, monkeypatch, Dinov2, "_features", 1)
    torch.testing.assert_close(extractor(images), expected, atol=1e-4, rtol=0)


def test_training_splits_its_batch_when_memory_runs_out(checkpoint, image_folder, tmp_path, monkeypatch):
    arguments = "train", checkpoint, image_folder
    expected = trained_weights(*arguments, tmp_path / "roomy", train_batch_size=5)
    with_room_for(2, monkeypatch, loop.Trainer, "_network", 1)
    found = trained_weights(*arguments, tmp_path / "tight", train_batch_size=5)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    with_room_for(0, monkeypatch, loop.Trainer, "_network", 1)
    with pytest.raises(MemoryError, match="a batch of 1 does not fit"):
        trained_weights(*arguments, tmp_path / "full")


def test_the_shape_with_most_of_the_work_is_the_one_compiled(monkeypatch):
    monkeypatch.setitem(compiling._BREAK_EVEN, "cpu", 0)
    monkeypatch.setattr(runtime, "compiled", lambda model, **_: model)
    network = runtime.Network(tiny_unet())
    for size in [1, 1, 1, 1, 8, 8] * 3:  # as a teacher's lead-in and its two steps
        network(torch.randn(size, 3, 8, 8), torch.tensor(5))
    assert network.path.compiled_shape[0] == 8


def test_graphs_are_freed_when_memory_runs_out(recorded, monkeypatch):
    pipe = pipeline(ProbabilityFlowScheduler())
    for seed in range(4):
        run(pipe, seed)
    graph = weakref.ref(recorded.pop())
    with_room_for(2, monkeypatch, FastPath, "_forward", 1)
    with pytest.raises(torch.OutOfMemoryError):
        run(pipe, 0, size=3)
    assert graph() is None


def test_a_callers_autocast_changes_nothing():
    pipe = pipeline(ProbabilityFlowScheduler())
    with torch.autocast("cpu"):
        found = run(pipe, 0)
    assert found.equal(run(pipe, 0))


def test_a_run_leaves_accelerate_free_to_choose_another_device(checkpoint, image_folder, tmp_path):
    trained_weights("train", checkpoint, image_folder, tmp_path, device="cpu")
    assert not PartialState._shared_state
