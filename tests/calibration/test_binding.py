"""A calibration runs on the network that it was fitted to, however that is loaded, and on no other."""

import pytest
import torch
from accelerate import cpu_offload
from diffusers import DDPMPipeline, DDPMScheduler
from helpers import tiny_unet

from ddim_ext import CalibratedScheduler, GeneralizedDDIMPipeline, calibrate


def calibrated(unet):
    return calibrate(DDPMPipeline(unet, DDPMScheduler(beta_end=0.005)), 2, max_network_calls=900)


def run(pipe):
    return pipe(num_inference_steps=2, output_type="np").images


@pytest.fixture(scope="module")
def scheduler():
    return calibrated(tiny_unet())


@pytest.mark.parametrize("kind", [DDPMPipeline, GeneralizedDDIMPipeline])
def test_any_pipeline_refuses_other_weights_and_options(scheduler, kind):
    pipe = kind(tiny_unet(), scheduler)
    assert run(pipe).shape == (1, 8, 8, 3)
    pipe.unet.conv_in.weight.data.mul_(1.1)
    with pytest.raises(ValueError, match="other weights"):
        run(pipe)
    pipe.scheduler = CalibratedScheduler.from_config(scheduler.config, fingerprints=[])
    assert run(pipe).shape == (1, 8, 8, 3)
    with pytest.raises(ValueError, match="another freq_shift"):
        run(kind(tiny_unet(freq_shift=1), scheduler))


def test_another_precision_size_or_fused_attention_is_the_same_network(scheduler):
    unet = tiny_unet(sample_size=16)
    unet.mid_block.attentions[0].fuse_projections()
    assert run(DDPMPipeline(unet, scheduler)).shape == (1, 16, 16, 3)
    in_half = calibrated(tiny_unet().to(torch.bfloat16))
    assert run(GeneralizedDDIMPipeline(tiny_unet().half(), in_half)).shape == (1, 8, 8, 3)
    with pytest.raises(ValueError, match="other weights"):
        run(GeneralizedDDIMPipeline(tiny_unet(seed=1).half(), in_half))


def test_an_offloaded_network_is_calibrated_and_recognised(scheduler):
    offloaded = cpu_offload(tiny_unet(), torch.device("cpu"))
    assert offloaded.conv_in.weight.is_meta
    assert calibrated(offloaded).config.fingerprints == scheduler.config.fingerprints
    assert run(GeneralizedDDIMPipeline(offloaded, scheduler)).shape == (1, 8, 8, 3)
