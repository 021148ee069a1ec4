import json

import pytest
import torch
import torch.nn.functional as F
import zoo
from diffusers import DDPMPipeline, DDPMScheduler
from helpers import tiny_unet
from torch import nn

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline, options
from ddim_ext.calibration import calibrator
from ddim_ext.core.metrics import pixel_error
from ddim_ext.runtime import precision
from ddim_ext.runtime.fallback import relative_error
from ddim_ext.runtime.int8 import Int8Conv, Int8Upsample, _rounded_keeping_sums
from ddim_ext.runtime.network import Network
from ddim_ext.samplers.opening import open_sampler

pytestmark = pytest.mark.skipif(not precision.has_int8(torch.device("cpu")), reason="needs AVX2")


def wide_unet():
    """With small residual branches, as training leaves them."""
    unet = tiny_unet(block_out_channels=(64, 64))
    for name, weight in unet.named_parameters():
        if name.endswith("conv2.weight"):
            weight.data *= 0.2
    return unet


@torch.no_grad()
@pytest.mark.parametrize("size", [(1, 1), (5, 8)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_each_sample_is_rounded_at_its_own_scale(size, has_bias):
    conv = nn.Conv2d(24, 10, 3, padding=1, bias=has_bias)
    features = torch.randn(3, 24, *size) * torch.tensor([1, 30, 1e4]).view(3, 1, 1, 1)
    pairs = [
        (Int8Conv(conv)(F.silu(features)), conv(F.silu(features))),
        (Int8Upsample(conv)(features), conv(F.interpolate(features, scale_factor=2))),
    ]
    for found, expected in pairs:
        assert max(map(relative_error, found, expected, strict=True)) < 0.03


@torch.no_grad()
def test_the_largest_products_do_not_overflow_and_flat_features_see_exact_sums():
    conv, features = nn.Conv2d(64, 16, 3, padding=1), torch.full((1, 64, 4, 4), 9.0)
    conv.weight[0] = 1
    assert relative_error(Int8Conv(conv)(features.clone())[:, 0], conv(features)[:, 0]) < 0.002
    kernels = 20 * torch.randn(64, 64, 3, 3)
    errors = _rounded_keeping_sums(kernels) - kernels
    assert errors.abs().max() < 1 and errors.sum((2, 3)).std() < 0.31  # plain rounding gives 0.87


@torch.no_grad()
def test_zeros_stay_exact_and_nan_stays_in_its_sample():
    conv, features = nn.Conv2d(8, 8, 3, padding=1), torch.zeros(2, 8, 4, 4)
    conv.weight[0], features[1, 0, 0, 0] = 0, torch.nan
    for layer in (Int8Conv(conv), Int8Upsample(conv)):
        blank, broken = layer(features.clone())
        torch.testing.assert_close(blank, conv.bias[:, None, None].expand_as(blank))
        assert broken.isnan().any()


@pytest.mark.parametrize("name", ["epsilon-linear", "epsilon-cosine", "v-conditional", "latent", "flow-unet", "edm"])
def test_trained_models_lose_little(name):
    pipe = GeneralizedDDIMPipeline.from_pretrained(zoo.FOLDER / name, precision="fp32")

    def images(steps):
        labels = torch.arange(32) % 10 if pipe.classes else None
        return 2 * pipe(32, steps, torch.Generator().manual_seed(0), None, labels, "pt").images

    converged, exact = images(30), images(5)
    pipe.precision = "int8"
    assert pipe.network.dtype == torch.int8
    assert pixel_error(images(5), converged) < pixel_error(exact, converged) + 0.005


def test_auto_takes_8_bits_for_a_wide_network_that_they_suit():
    unet = wide_unet()
    assert Network(unet).dtype == torch.int8 != Network(tiny_unet()).dtype

    # A channel that no later layer reads takes up the whole range, and leaves the others no bits.
    with torch.no_grad():
        for block in unet.up_blocks[-1].resnets:
            block.norm2.bias[0], block.conv2.weight[:, 0] = 2000, 0
    network, inputs = Network(unet), (torch.randn(2, 3, 8, 8), torch.tensor(500))
    assert network.is_tuned and network.dtype != torch.int8
    assert relative_error(network(*inputs), unet(*inputs).sample) < 0.02


@pytest.mark.parametrize(("begun", "recorded"), [("fp32", "float32"), ("bf16", "bfloat16"), ("auto", "int8")])
def test_a_folder_is_finished_in_the_precision_that_began_it(begun, recorded, tmp_path):
    DDPMPipeline(wide_unet(), DDPMScheduler()).save_pretrained(model := str(tmp_path / "model"))
    shared = {"num_inference_steps": 2, "output_dir": tmp_path / "out"}
    ddim_ext.sample(model, num_images=1, precision=begun, **shared)
    assert ddim_ext.sample(model, num_images=2, **shared).num_new == 1
    assert json.loads((tmp_path / "out/settings.json").read_text())["settings"]["precision"] == recorded
    with pytest.raises(ValueError, match="precision is"):
        ddim_ext.sample(model, num_images=3, precision="fp16", **shared)


def test_work_on_small_errors_takes_8_bits_only_if_asked(monkeypatch, tmp_path):
    pipe = DDPMPipeline(wide_unet(), DDPMScheduler())
    pipe.save_pretrained(model := str(tmp_path))
    jobs = [
        (options.SampleOptions(model), True),
        (options.CalibrateOptions(model, (5,)), True),
        (options.CalibrateOptions(model, (5, 6)), False),
        (options.InvertOptions(model, ""), False),
        (options.LikelihoodOptions(model, ""), False),
        (options.SweepOptions(model), False),
        (options.SweepOptions(model, precision="int8"), True),
    ]
    for asked, is_int8 in jobs:
        assert (open_sampler(model, asked, torch.device("cpu")).network.dtype == torch.int8) == is_int8
    monkeypatch.setattr(calibrator, "_fit", lambda host, *_: host.dtype)
    for each in (pipe, GeneralizedDDIMPipeline(pipe.unet, pipe.scheduler)):
        assert ddim_ext.calibrate(each, 5) == torch.int8 != ddim_ext.calibrate(each, 6)


def test_other_hardware_refuses_it_and_auto_passes_it_over(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(ValueError, match="AVX2"):
        Network(wide_unet(), "int8")
    assert Network(wide_unet()).dtype != torch.int8
