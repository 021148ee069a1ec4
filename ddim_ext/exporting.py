"""A whole sampler as one program: network, schedule, calibration, guidance and decoder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ddim_ext.core.denoiser import denoiser_of
from ddim_ext.core.plans import sample
from ddim_ext.models.guidance import guided
from ddim_ext.models.unets import label_conditions
from ddim_ext.pipeline import GeneralizedDDIMPipeline
from ddim_ext.schedulers.steps import has_plan

type Runner = Callable[..., Tensor]


class WholeSampler(nn.Module):
    """From unit noise, and a conditional model's class numbers, to images in [0, 1]."""

    def __init__(self, pipe: GeneralizedDDIMPipeline, steps: int) -> None:
        super().__init__()
        self.unet, self.autoencoder = pipe.unet, pipe.autoencoder
        self._guidance, self._codec = pipe.guidance(), pipe.codec
        scheduler = pipe.scheduler_at(self._guidance)
        if not has_plan(scheduler):
            raise ValueError(f"a {type(scheduler).__name__} cannot be exported; use a scheduler of ddim-ext's")
        self._plan = scheduler.make_plan(steps)
        if self._plan.is_stochastic:
            raise ValueError("an exported sampler takes one noise, so it must be deterministic; use eta=0")
        self._numbers = None if pipe.classes is None else torch.tensor(pipe.classes.numbers)

    def forward(self, noise: Tensor, class_labels: Tensor | None = None) -> Tensor:
        if class_labels is not None and self._numbers is not None:
            matches = class_labels[:, None] == self._numbers
            rows = (matches * torch.arange(len(self._numbers))).sum(1)
            # An unknown class goes past the embedding's last row, where looking it up fails.
            class_labels = rows.where(matches.sum(1) > 0, self.unet.config.num_class_embeds)
        network = guided(lambda *given, **named: self.unet(*given, **named).sample, self._guidance)
        return self._codec.decode(sample(denoiser_of(network), self._plan, noise, label_conditions(class_labels)))


@torch.no_grad()
def traced(sampler: WholeSampler, inputs: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    sampler(*inputs)  # or the plan would keep the tracer's stand-ins for the tensors that it makes on first use
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    program = torch.export.export(sampler, inputs, dynamic_shapes=shapes, strict=False)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # which holds local paths
    return program


def write_pt2(program: torch.export.ExportedProgram, path: Path) -> Runner:
    """Each writer gives a function that runs the file that it wrote."""
    with path.open("wb") as file:
        torch.export.save(program, file)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def write_onnx(program: torch.export.ExportedProgram, path: Path) -> Runner:
    import onnxruntime

    names = list(program.graph_signature.user_inputs)
    converted: Any = torch.onnx.export(program, input_names=names, output_names=["images"], verbose=False)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    path.write_bytes(converted.model_proto.SerializeToString())
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: each.numpy() for name, each in zip(names, inputs, strict=True)})[0]
    )
