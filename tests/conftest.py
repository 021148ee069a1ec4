import os
import tempfile

# Before the Hub client is imported, so that no test touches the user's cache, token or network.
os.environ.update(HF_HOME=tempfile.mkdtemp(prefix="ddim-ext-tests-"), HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.pop("HF_TOKEN", None)
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)
os.environ["OMP_NUM_THREADS"] = "1"  # the networks are too small to share

from unittest import mock

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler
from fake_gpu import Recorder
from helpers import random_images, tiny_unet

from ddim_ext.runtime import compiling, fallback, graphs
from ddim_ext.training import loop


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unwarned():
    fallback.causes.clear()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    DDPMPipeline(tiny_unet(), DDPMScheduler(beta_end=0.005, variance_type="fixed_large")).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def conditional_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conditional")
    scheduler = DDPMScheduler(prediction_type="v_prediction", beta_schedule="squaredcos_cap_v2")
    DDPMPipeline(tiny_unet(num_class_embeds=3), scheduler).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    """Twelve images in three class folders."""
    folder = tmp_path_factory.mktemp("images")
    for index, image in enumerate(random_images(12)):
        (folder / f"class{index // 4}").mkdir(exist_ok=True)
        image.save(folder / f"class{index // 4}" / f"{index:02d}.png")
    return str(folder)


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """Options that choose a tiny random DINOv2 as the feature network."""
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dinov2")
    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56, initializer_range=0.3
    )
    Dinov2Model(config).save_pretrained(folder)
    return {"features": "dinov2", "feature_model": str(folder)}


@pytest.fixture(scope="session")
def inception_weights(tmp_path_factory):
    """Random weights in the layout of torch-fidelity's file."""
    from torch_fidelity import feature_extractor_inceptionv3 as fidelity

    extractor = fidelity.FeatureExtractorInceptionV3
    with mock.patch.object(fidelity, "load_state_dict_from_url"), mock.patch.object(extractor, "load_state_dict"):
        network = extractor("inception", ["2048"])
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, fidelity.BasicConv2d):
            torch.nn.init.kaiming_normal_(layer.conv.weight)
            layer.bn.running_mean.normal_(0, 0.1)
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.fixture
def recorded(monkeypatch):
    """Turns graphs on for the CPU and the meta device, and lists them."""
    made, capture = [], graphs.Graphs._capture

    def record(self, work):
        if self._device.type == "cuda":
            graph, output = capture(self, work)
        else:
            with torch.inference_mode(), Recorder() as graph:  # which shows it composite operators whole
                output = work()
        made.append(graph)
        return graph, output

    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ("cuda", "cpu", "meta"))
    monkeypatch.setattr(graphs.Graphs, "_capture", record)
    return made


@pytest.fixture
def compiles(monkeypatch):
    """Makes every job long enough to compile, allows no graph break, and lists what was compiled."""
    traced, compile_model = [], torch.compile
    torch.compiler.reset()

    def backend(graph, _):
        traced.append(graph)
        return graph

    monkeypatch.setattr(compiling, "_BREAK_EVEN", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(loop, "_COMPILED_ON", ("cpu", "cuda"))
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_model(model, fullgraph=True, backend=backend))
    return traced
