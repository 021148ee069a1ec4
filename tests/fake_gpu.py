"""What stands in for a GPU, and the small jobs that run on it."""

import torch
from helpers import generator, tiny_unet
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline

SHORT = {"train_batch_size": 4, "mixed_precision": "no"}


class Recorder(TorchDispatchMode):
    """A graph: replaying it repeats the operators on the same memory, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.operators = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, inputs=(), keywords=None):
        output = operator(*inputs, **keywords or {})
        self.operators.append((operator, inputs, keywords or {}, output))
        return output

    def replay(self):
        for operator, inputs, keywords, output in self.operators:
            for kept, new in zip(tree_leaves(output), tree_leaves(operator(*inputs, **keywords)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

    def copies_from_the_host(self):
        """A host scalar is only a kernel's argument."""
        found = []
        for operator, inputs, _, output in self.operators:
            tensors = [each for each in tree_leaves([inputs, output]) if isinstance(each, torch.Tensor)]
            if any(each.is_meta for each in tensors) and any(each.is_cpu and each.ndim for each in tensors):
                found.append(operator)
        return found


def pipeline(scheduler, device="cpu", precision="fp32"):
    pipe = GeneralizedDDIMPipeline(tiny_unet(num_class_embeds=3).to(device), scheduler)
    pipe.precision = precision
    return pipe


def run(pipe, seed, size=2, steps=3):
    return pipe(size, steps, generator(seed), class_labels=seed % 3, output_type="pt").images


def trained_weights(job, checkpoint, images, folder, **options):
    if job == "train":
        ddim_ext.train(images, 6, checkpoint, **SHORT | options, output_dir=folder)
    else:
        options |= {"start_steps": 8, "steps_per_stage": 6, "num_eval_images": 1}
        ddim_ext.distill(checkpoint, images, **SHORT | options, output_dir=folder)
    return load_file(folder / "unet" / "diffusion_pytorch_model.safetensors")


def with_room_for(images, monkeypatch, owner, name, position, error=torch.OutOfMemoryError):
    method = getattr(owner, name)

    def limited(*arguments):
        if len(arguments[position]) > images:
            raise error
        return method(*arguments)

    monkeypatch.setattr(owner, name, limited)
