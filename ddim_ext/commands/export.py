"""`ddim-ext export`: a whole sampler as one file."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from ddim_ext import checks, exporting
from ddim_ext.io.storage import atomic
from ddim_ext.options import ExportOptions, SamplerOptions, job
from ddim_ext.runtime.fallback import first_line
from ddim_ext.samplers.opening import open_unet_sampler

_WRITERS = {".pt2": exporting.write_pt2, ".onnx": exporting.write_onnx}
_TOLERANCE = 1e-3
_TRACED, _CHECKED = range(2), (range(2, 3), range(3, 6))  # images, in batches of other sizes than the traced one


@dataclass
class ExportResult:
    file: Path
    inputs: dict[str, list[int | str]]
    output: list[int | str]
    largest_difference: float

    def __str__(self) -> str:
        inputs = " and ".join(f"{name} {shape}" for name, shape in self.inputs.items())
        agreement = f"within {self.largest_difference:.1g} of the pipeline's"
        return f"Wrote {self.file}: from {inputs} to images {self.output}, {agreement}"


@job(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    """Write the file, if what it gives on other noises and batch sizes is what the float32 pipeline gives."""
    path = Path(options.file).expanduser()
    checks.one_of("the file's suffix", path.suffix, _WRITERS)
    if path.suffix == ".onnx" and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise ValueError('an ONNX file needs more packages; run `pip install "ddim-ext[onnx]"`')
    asked = {key: value for key, value in vars(options).items() if key not in ("model", "file")}
    sampler = open_unet_sampler(options.model, SamplerOptions(precision="fp32", **asked), torch.device("cpu"))
    whole = exporting.WholeSampler(sampler.pipe, sampler.steps)

    def inputs(indices: range) -> tuple[Tensor, ...]:
        labels = sampler.labels(indices)
        return sampler.noise(indices), *([torch.tensor(labels)] if labels else [])

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial, torch.no_grad():
        try:
            run = _WRITERS[path.suffix](exporting.traced(whole, inputs(_TRACED)), partial)
            found = torch.cat([run(*inputs(indices)) for indices in _CHECKED])
        except RuntimeError as error:
            raise ValueError(f"this sampler cannot be exported: {first_line(error)}") from error
        expected = torch.cat([images for indices in _CHECKED for _, images in sampler.images(indices)])
        differences = (found - expected).abs().flatten(1).amax(1)
        # Rounding can tip one latent of a quantizing autoencoder into another code.
        if not (differences.max() if sampler.pipe.autoencoder is None else differences.median()) <= _TOLERANCE:
            raise ValueError(f"the exported sampler is {differences.max():.2g} off the pipeline, so it was not written")
    shapes: dict[str, list[int | str]] = {"noise": ["batch", *sampler.sample_shape]}
    shapes |= {"class_labels": ["batch"]} if sampler.classes else {}
    return ExportResult(path, shapes, ["batch", *sampler.image_shape], differences.max().item())
