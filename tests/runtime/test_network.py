import pytest
import torch
from helpers import rmse, tiny_unet

from ddim_ext.runtime.layers import PrepackedConv
from ddim_ext.runtime.network import Network
from ddim_ext.runtime.precision import has_int8
from ddim_ext.runtime.twin import can_prepack

ARCHITECTURES = [
    {},
    {"sample_size": (8, 12), "in_channels": 1, "out_channels": 1, "resnet_time_scale_shift": "scale_shift"},
    {"down_block_types": ("AttnDownBlock2D",) * 2, "up_block_types": ("AttnUpBlock2D",) * 2, "attention_head_dim": 4},
    {"down_block_types": ("ResnetDownsampleBlock2D",) * 2, "up_block_types": ("ResnetUpsampleBlock2D",) * 2},
    {"down_block_types": ("AttnDownBlock2D",) * 2, "attention_head_dim": None, "mid_block_scale_factor": 2},
    {"time_embedding_type": "learned", "num_train_timesteps": 1000, "downsample_padding": 0, "dropout": 0.5},
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02), ("fp16", 0.003), ("int8", 0.02)])
def test_the_tuned_network_computes_the_same_function(architecture, precision, tolerance):
    if precision == "int8" and not has_int8(torch.device("cpu")):
        pytest.skip("needs AVX2")
    unet = tiny_unet(**architecture)
    sample, t = torch.randn(2, unet.config.in_channels, 8, 12), torch.tensor([999, 3])
    expected = unet(sample, t).sample
    network = Network(unet.train(), precision)
    assert network.is_tuned and rmse(network(sample, t), expected) < tolerance


@pytest.mark.skipif(not can_prepack(torch.device("cpu"), torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(1, 512, 8, 8), (16, 512, 4, 4), (1, 512, 33, 33)])
def test_weights_are_not_reordered_on_every_call(shape, capfd):
    conv, features = PrepackedConv(torch.nn.Conv2d(512, 256, 1), torch.float32), torch.randn(shape)
    conv(features)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        conv(features)
    log = capfd.readouterr().out
    assert ",convolution," in log and ",reorder," not in log


def test_half_precision_leaves_the_timestep_and_the_label_unrounded():
    unet, seen = tiny_unet(num_class_embeds=3), []
    network = Network(unet, "bf16")
    unet.mid_block.resnets[0].time_emb_proj.register_forward_hook(lambda _, __, output: seen.append(output))
    inputs = torch.randn(2, 3, 8, 8), torch.tensor([999, 3]), torch.tensor([0, 2])
    unet(*inputs)
    network(*inputs)  # whose layers share their originals' hooks
    assert network.dtype == torch.bfloat16
    torch.testing.assert_close(*seen)


def test_half_precision_adds_no_tint(monkeypatch):
    unet, sample, t = tiny_unet(sample_size=32), torch.randn(32, 3, 32, 32), torch.tensor(850)

    def tint():
        return (Network(unet, "bf16")(sample, t) - unet(sample, t).sample).mean((0, 2, 3)).norm()

    corrected = tint()
    monkeypatch.setattr("ddim_ext.runtime.trial._remove_drift", lambda *_: None)
    assert corrected < tint() / 2


def test_a_native_ve_network_runs_in_float32():
    blocks = {"down_block_types": ("SkipDownBlock2D",) * 2, "up_block_types": ("SkipUpBlock2D",) * 2}
    unet = tiny_unet(time_embedding_type="fourier", norm_num_groups=None, **blocks)
    sample, sigma = 50 * torch.randn(1, 3, 8, 8), torch.tensor(50.0)
    torch.testing.assert_close(Network(unet)(sample, sigma), unet(sample, sigma).sample)


def test_only_a_long_job_is_compiled(monkeypatch):
    shapes, compile_model = [], torch.compile

    def compile_whole(model, **_):
        model.register_forward_pre_hook(lambda _, inputs: shapes.append(len(inputs[0])))
        return compile_model(model, fullgraph=True, backend="eager")

    monkeypatch.setattr(torch, "compile", compile_whole)
    network, sample, t = Network(tiny_unet(), "fp32"), torch.randn(2, 3, 8, 8), torch.tensor(5)
    network.expect(20)
    eager = [network(sample, t) for _ in range(10)][-1]
    assert not shapes
    network.expect(10**12)
    torch.testing.assert_close([network(sample, t) for _ in range(10)][-1], eager, atol=1e-5, rtol=0)
    assert shapes
