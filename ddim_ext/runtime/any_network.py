"""The speed-ups that need no knowledge of a network's layers: half precision, compiling and CUDA graphs."""

import copy
import inspect
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ddim_ext.core.tensors import to_device_async
from ddim_ext.runtime.compiling import compiled
from ddim_ext.runtime.devices import is_out_of_memory
from ddim_ext.runtime.fallback import require_agreement, warn_of
from ddim_ext.runtime.fast_path import FastPath
from ddim_ext.runtime.precision import DTYPES, half_that_pays, tolerance_of
from ddim_ext.runtime.twin import is_all_stock_code

_TENSOR = object()  # marks a tensor's place among a call's arguments


class AnyNetwork:
    """`module` takes the model's place in a stock pipeline, and gives its results in the model's own precision."""

    def __init__(self, model: Any, precision: str) -> None:
        if precision == "int8":
            raise ValueError(f"precision int8 is for a UNet2DModel, and this is a {type(model).__name__}")
        self.model, self._is_tuned = model, is_all_stock_code(model)
        self.dtype = model.dtype
        if self._is_tuned and precision != "auto":
            self.dtype = DTYPES[precision]
        elif self._is_tuned and model.dtype == torch.float32:
            self.dtype = half_that_pays(model) or model.dtype
        self._twin = model if self.dtype == model.dtype else _cast(model, self.dtype, model._keep_in_fp32_modules or ())
        self._paths: dict[Hashable, FastPath] = {}
        self._signature, self._expected = inspect.signature(model.forward), 0
        self.passes = 0
        """The samples that have gone through it."""
        self.module = copy.copy(model)
        self.module.forward, self.module.inner_dtype = self._forward, self.dtype

    def expect(self, image_calls: int) -> None:
        self._expected = image_calls
        for path in self._paths.values():
            path.expect(image_calls)

    def _forward(self, *given: Any, **named: Any) -> Any:
        arguments = dict(self._signature.bind(*given, **named).arguments)
        leaves, layout = tree_flatten(arguments | {"return_dict": False})
        tensors = [to_device_async(each, self.model.device) for each in leaves if isinstance(each, Tensor)]
        self.passes += len(tensors[0])
        if not self._is_tuned:
            return self.model(*given, **named)
        others = [_TENSOR if isinstance(each, Tensor) else each for each in leaves]
        if (key := (str(layout), repr(others))) not in self._paths:
            self._paths[key] = self._tried_path(partial(_run, layout, others), tensors)
        output = self._paths[key](*tensors)
        return Transformer2DModelOutput(output) if arguments.get("return_dict", True) else (output,)

    def _tried_path(self, run: Callable[..., Tensor], tensors: list[Tensor]) -> FastPath:
        if self._twin is not self.model:
            expected = run(self.model, self.model.dtype, *tensors)
            try:
                require_agreement(
                    run(self._twin, self.dtype, *tensors), expected, tolerance_of(self.dtype, self.model.dtype)
                )
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                warn_of("the network's tuned twin", error)
                self._twin, self.dtype = self.model, self.model.dtype
        twin, dtype = self._twin, self.dtype
        path = FastPath(
            partial(run, twin, dtype), lambda: partial(run, compiled(twin), dtype), self.model.device, dtype
        )
        path.expect(self._expected)
        return path


def _run(layout: Any, others: list[Any], network: Any, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
    def cast(values: Tensor) -> Tensor:  # timesteps and scales have one dimension, and keep their precision
        return values.to(dtype) if values.is_floating_point() and values.ndim > 1 else values

    with torch.inference_mode():
        waiting = (each.clone() for each in tensors)  # fresh copies look alike to the compiler
        arguments = tree_unflatten([next(waiting) if each is _TENSOR else each for each in others], layout)
        positions = {name: each for name, each in arguments.items() if name.endswith("_ids")}
        output = network(**tree_map_only(Tensor, cast, arguments) | positions)[0]
    return output.to(tensors[0].dtype, copy=True)


def _cast(module: nn.Module, dtype: torch.dtype, kept_in_float32: Any) -> Any:
    """What loading the model in `dtype` would give, beside the original."""

    def cast(values: Any) -> Any:
        return values.detach().to(dtype) if values is not None and values.is_floating_point() else values

    twin = copy.copy(module)
    twin._modules = {
        name: child if child is None or name in kept_in_float32 else _cast(child, dtype, kept_in_float32)
        for name, child in module._modules.items()
    }
    twin._buffers = {name: cast(each) for name, each in module._buffers.items()}
    twin._parameters = {
        name: each if each is None or name in kept_in_float32 else nn.Parameter(cast(each), requires_grad=False)
        for name, each in module._parameters.items()
    }
    return twin
