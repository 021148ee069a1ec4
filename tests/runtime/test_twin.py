"""Whatever is done to a network, and whenever, the pipeline gives what the network itself gives."""

import random

import pytest
import torch
import zoo
from diffusers import DDIMScheduler
from helpers import solve, tiny_unet
from torch import nn

from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.runtime import layers
from ddim_ext.runtime.network import Network


def one_of(unet, kind, chance):
    return chance.choice([each for each in unet.modules() if isinstance(each, kind)])


def tile(unet, chance):
    for layer in unet.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "circular"


def replace_layer(unet, chance):
    block = chance.choice([each for each in unet.modules() if hasattr(each, "conv1")])
    block.conv1 = nn.Sequential(block.conv1, nn.Tanh())


def patch_convolution(unet, chance):
    layer = one_of(unet, nn.Conv2d, chance)
    layer._conv_forward = lambda *inputs: nn.Conv2d._conv_forward(layer, *inputs).roll(1, -1)


def dilate(unet, chance):
    layer = chance.choice([unet.conv_in, unet.conv_out, unet.up_blocks[0].upsamplers[0].conv])
    layer.dilation = layer.padding = (2, 2)
    layer._reversed_padding_repeated_twice = [2] * 4


def flip_kernel(unet, chance):
    weight = chance.choice([unet.conv_in, unet.conv_out]).weight.data
    weight.copy_(weight.flip(-1))


def hook(unet, chance):
    layer = chance.choice([unet.conv_out, unet.up_blocks[0].upsamplers[0], one_of(unet, nn.GroupNorm, chance)])
    layer.register_forward_hook(lambda _, __, output: output * 0.7)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


EDITS = [
    *(tile, replace_layer, patch_convolution, dilate, flip_kernel, hook),
    lambda unet, chance: one_of(unet, nn.Conv2d, chance).register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    lambda unet, chance: setattr(one_of(unet, nn.GroupNorm, chance), "eps", 1.0),
    lambda unet, chance: setattr(unet.mid_block.resnets[0], "output_scale_factor", 3.0),
    lambda unet, chance: setattr(unet.conv_out, "bias", None),
    lambda unet, chance: setattr(unet, "conv_act", nn.GELU()),
    lambda unet, chance: unet.register_to_config(center_input_sample=True),
    lambda unet, chance: one_of(unet, nn.Linear, chance).weight.data.neg_(),
    lambda unet, chance: nn.utils.parametrize.register_parametrization(unet.conv_in, "weight", Doubled()),
]


@torch.no_grad()
@pytest.mark.parametrize("seed", range(2 * len(EDITS)))
def test_edits_before_and_after_the_first_call(seed):
    chance, precision = random.Random(seed), ("fp32", "bf16")[seed // len(EDITS)]
    pipe = GeneralizedDDIMPipeline.from_pretrained(zoo.FOLDER / "epsilon-linear", precision=precision)
    sample, timestep = torch.randn(2, *pipe.image_shape), torch.tensor(200)
    edits = [EDITS[seed % len(EDITS)], *chance.sample(EDITS, 2)]
    for edit in edits if chance.random() < 0.5 else [lambda *_: None, *edits]:
        edit(pipe.unet, chance)
        expected = pipe.unet(sample, timestep).sample
        error = (pipe.network(sample, timestep) - expected).norm() / expected.norm()
        assert error < (0.03 if pipe.network.dtype == torch.bfloat16 else 1e-4)


def test_a_tiling_network_is_still_tuned_and_an_unchanged_one_keeps_its_twin():
    pipe = GeneralizedDDIMPipeline(tiny_unet(), DDIMScheduler())
    tile(pipe.unet, None)
    network = pipe.network
    pipe(num_inference_steps=2)
    assert network.is_tuned and pipe.network is network


@pytest.mark.parametrize("owner", [nn.Conv2d, nn.SiLU])
def test_a_patched_class_is_noticed(owner, monkeypatch):
    pipe, inputs = GeneralizedDDIMPipeline(tiny_unet(), DDIMScheduler()), (torch.randn(1, 3, 8, 8), torch.tensor(5))
    forward, _ = owner.forward, pipe.network
    monkeypatch.setattr(owner, "forward", lambda layer, features: 1.1 * forward(layer, features))
    torch.testing.assert_close(pipe.network(*inputs), pipe.unet(*inputs).sample)


@torch.no_grad()
def test_a_patched_function_is_noticed(monkeypatch):
    pipe, inputs = GeneralizedDDIMPipeline(tiny_unet(), DDIMScheduler()), (torch.randn(1, 3, 8, 8), torch.tensor(5))
    interpolate, _ = nn.functional.interpolate, pipe.network
    monkeypatch.setattr(nn.functional, "interpolate", lambda *given, **named: interpolate(*given, **named).flip(-1))
    torch.testing.assert_close(pipe.network(*inputs), pipe.unet(*inputs).sample)


@torch.no_grad()
def test_an_edit_by_a_callback_holds_from_the_next_step():
    def flip(pipe, *_):
        pipe.unet.conv_out.weight.data.neg_()

    pipe, noise = GeneralizedDDIMPipeline(tiny_unet(), DDIMScheduler()), torch.randn(1, 3, 8, 8)
    pipe.precision = "fp32"
    found = pipe(1, 2, latents=noise, output_type="latent", callback_on_step_end=flip).images
    for timestep in pipe.scheduler.timesteps:
        noise = solve(pipe.unet, pipe.scheduler, noise, timesteps=[timestep])
        flip(pipe)
    torch.testing.assert_close(found, noise, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_twin_that_differs_gives_way_to_the_model(precision, monkeypatch, caplog):
    upsample, unet, inputs = layers.FusedUpsample.forward, tiny_unet(), (torch.randn(1, 3, 8, 8), torch.tensor(5))
    monkeypatch.setattr(layers.FusedUpsample, "forward", lambda *arguments: 1.05 * upsample(*arguments))
    assert Network(unet, precision)(*inputs).equal(unet(*inputs).sample)
    assert caplog.text.count("without the network's tuned twin") == 1
