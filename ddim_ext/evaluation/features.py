"""The networks whose features are compared. They run in float32, each with the resize that belongs to it."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ddim_ext.io import pixels
from ddim_ext.models.identity import fingerprint
from ddim_ext.options import FeatureOptions
from ddim_ext.runtime.devices import in_fitting_batches
from ddim_ext.runtime.precision import exact_float32
from ddim_ext.runtime.streams import in_streams

_VALUES_IN_A_LAYER = 2**19  # of either network, roughly, for one image


class Extractor(ABC):
    width: int
    protocol: dict[str, Any]

    def __init__(self, network: Any, device: torch.device) -> None:
        self.network, self.device = network.eval().to(device), device
        self.batch_size = max(8, 2 * torch.get_num_threads()) if device.type == "cpu" else 128

    @abstractmethod
    def _features(self, images: Sequence[Tensor]) -> Tensor: ...

    def _in_streams(self, forward: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        return in_streams(torch.no_grad()(forward), _VALUES_IN_A_LAYER, batch) if batch.is_cpu else forward(batch)

    @torch.no_grad()
    def __call__(self, images: Sequence[Tensor] | Tensor) -> Tensor:
        """Features of uint8 images of any sizes."""
        colour = [image if len(image) == 3 else pixels.to_pixels(pixels.to_pil(image)) for image in images]
        with exact_float32(self.device.type == "cuda"):
            return torch.cat([features for _, features in in_fitting_batches(colour, self._features, self)])


class Inception(Extractor):
    width = 2048

    def __init__(self, weights: Path | None, device: torch.device) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import BasicConv2d, FeatureExtractorInceptionV3

        # torch-fidelity would unpickle a file as it is, so it gets a copy that holds only tensors.
        torch.save(_downloaded_weights() if weights is None else _read_weights(weights), tensors := io.BytesIO())
        tensors.seek(0)
        try:
            network = FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=tensors).eval()
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{weights} is not torch-fidelity's Inception file: {str(error)[:120]}") from error
        network.fc = nn.Identity()
        self.protocol = {"features": "inception", "weights": fingerprint(network), "resize": "TensorFlow bilinear, 299"}
        for layer in network.modules():
            if isinstance(layer, BasicConv2d):
                layer.conv, layer.bn = nn.utils.fuse_conv_bn_eval(layer.conv, layer.bn), nn.Identity()
        super().__init__(network.to(memory_format=torch.channels_last), device)

    def _features(self, images: Sequence[Tensor]) -> Tensor:
        if len({image.shape for image in images}) > 1:
            return torch.cat([self._features([image]) for image in images])
        return self._in_streams(lambda batch: self.network(batch)[0], torch.stack(list(images)).to(self.device))


def _read_weights(path: Path) -> Any:
    try:
        return torch.load(Path(path).expanduser(), "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is not torch-fidelity's Inception file: {str(error)[:120]}") from error


def _downloaded_weights() -> Any:
    """From torch-fidelity's own place, where a copy that was cut short is replaced."""
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    path = Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2])
    with suppress(ValueError):
        return _read_weights(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(URL_INCEPTION_V3, str(path))
        return _read_weights(path)
    except (OSError, ValueError, HTTPException) as error:
        raise OSError(f"cannot download the Inception weights ({error}); pass inception_weights") from error


class Dinov2(Extractor):
    def __init__(self, model: str, device: torch.device) -> None:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        if not config.model_type.startswith("dinov2"):
            raise ValueError(f"feature_model must be a DINOv2 model; {model} is a {config.model_type}")
        network = AutoModel.from_pretrained(model, dtype=torch.float32, trust_remote_code=False)
        self.width = config.hidden_size
        self.protocol = {"features": "dinov2", "weights": fingerprint(network), "resize": "Pillow bicubic, 224"}
        super().__init__(network, device)

    def _features(self, images: Sequence[Tensor]) -> Tensor:
        resized = [pixels.to_pil(image).resize((224, 224), Image.Resampling.BICUBIC) for image in images]
        batch = torch.stack([pixels.to_pixels(image) for image in resized]).to(self.device) / 255
        mean, std = batch.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return self._in_streams(lambda normed: self.network(pixel_values=normed).pooler_output, (batch - mean) / std)


def load_extractor(options: FeatureOptions, device: torch.device) -> Extractor:
    is_dinov2 = options.features == "dinov2"
    extractor = Dinov2(options.feature_model, device) if is_dinov2 else Inception(options.inception_weights, device)
    extractor.batch_size = min(extractor.batch_size, options.batch_size or extractor.batch_size)
    return extractor
