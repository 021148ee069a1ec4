"""The one training loop. An objective gives it batches and a loss."""

import copy
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers
from diffusers.optimization import get_linear_schedule_with_warmup
from diffusers.training_utils import EMAModel
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ddim_ext import checks
from ddim_ext.core.denoiser import NetworkCall
from ddim_ext.core.noise import generators_for
from ddim_ext.core.tensors import to_device_async
from ddim_ext.hub import open_repo, push_folder
from ddim_ext.io.runs import run_folder
from ddim_ext.io.storage import atomic
from ddim_ext.models.codecs import Codec
from ddim_ext.models.unets import sample_shape
from ddim_ext.options import LoopOptions
from ddim_ext.runtime.compiling import PassTimer, compiled
from ddim_ext.runtime.devices import default_batch_size, is_out_of_memory, own_randomness
from ddim_ext.runtime.fallback import is_eager, warn_of
from ddim_ext.runtime.layers import tune_cpu_attention
from ddim_ext.runtime.precision import LARGE_NETWORK, native_half
from ddim_ext.runtime.processes import Processes
from ddim_ext.training.data import Batch, Examples, Updates

_UPDATES_BETWEEN_READS = 10  # reading a loss makes the host wait for the device
_COMPILED_ON = ("cuda",)


class Objective(Protocol):
    @property
    def examples(self) -> Examples: ...

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        """The mean over the batch."""


class Trainer:
    """Trains `unet` in place, a stage at a time. `rate` is the default learning rate for a CIFAR-sized network."""

    def __init__(
        self,
        unet: Any,
        codec: Codec,
        options: LoopOptions,
        processes: Processes,
        rate: float,
        passes: int = 1,
        stages: int = 1,
    ) -> None:
        self.unet, self.options, self.processes = unet, options, processes
        self._codec = codec
        self._pieces, self._stages = options.gradient_accumulation_steps, stages
        size, shape = unet.num_parameters(), codec.image_shape(sample_shape(unet.config))
        is_large = size >= LARGE_NETWORK
        # Training holds every layer's activations, and a loss that passes through the network N times holds N sets.
        fitting = default_batch_size(processes.device, shape) // passes // (1 if processes.device.type == "cpu" else 4)
        batch_size = options.train_batch_size or max(1, min(128, fitting * (1 if is_large else 2)))
        self.global_batch = batch_size * options.gradient_accumulation_steps * processes.count
        default_rate = min(2e-3, rate * (35e6 / size) ** 0.6 * min(1, self.global_batch / 64) ** 0.5)
        self.learning_rate = default_rate if options.learning_rate is None else options.learning_rate
        self.mixed_precision = _mixed_precision(options.mixed_precision, processes.device, is_large)
        on_cpu = processes.device.type == "cpu"
        self._layout = torch.contiguous_format if on_cpu and not is_large else torch.channels_last
        if on_cpu:
            unet.apply(tune_cpu_attention)
        if options.report_to is not None:
            installed = [str(tracker) for tracker in get_available_trackers()]
            checks.one_of("report_to, among the trackers installed,", options.report_to, installed)
        self.pushed_url: str | None = None
        self._logged, self._may_compile = 0, True

    @property
    def precision(self) -> str:
        """For networks that run beside the one in training."""
        return "fp32" if self.mixed_precision == "no" else self.mixed_precision

    @property
    def recipe(self) -> dict[str, Any]:
        """What decides the weights."""
        kept = ("max_grad_norm", "ema_max_decay", "random_flip", "seed")
        chosen = {"global_batch_size": self.global_batch, "learning_rate": self.learning_rate}
        return chosen | {"mixed_precision": self.mixed_precision} | {key: getattr(self.options, key) for key in kept}

    @contextmanager
    def run(self, settings: Mapping[str, Any]) -> Iterator[Path]:
        """Hold the output folder and the accelerator, and push the result if asked."""
        options, processes = self.options, self.processes
        pushes = options.push_to_hub and processes.is_main
        if pushes:
            repo = open_repo(options.hub_model_id or Path(options.output_dir).resolve().name, options.hub_private_repo)
        notes = {"num_processes": processes.count}
        with run_folder(options.output_dir, processes, {**settings, **self.recipe}, notes) as self._folder:
            self._accelerator = Accelerator(
                mixed_precision=self.mixed_precision,
                cpu=processes.device.type == "cpu",
                device_placement=False,
                log_with=options.report_to,
                project_dir=self._folder / "logs" if options.report_to else None,
            )
            try:
                self._accelerator.init_trackers("ddim-ext", self.recipe)
                # A shallow copy shares the weights, and keeps accelerate's wrappers off the model that is saved.
                model = copy.copy(self.unet.to(processes.device, memory_format=self._layout))
                self._model = self._forward = self._accelerator.prepare(model)
                yield self._folder
            finally:
                for tracker in self._accelerator.trackers:
                    tracker.finish()
                # Or the next run in this process could choose neither its precision nor its device.
                AcceleratorState._reset_state(reset_partial_state=processes.count == 1)
            if pushes:
                self.pushed_url = push_folder(self._folder, repo.repo_id).url

    def fit(
        self,
        stage: str,
        objective: Objective,
        updates: int,
        preview: Callable[[int], None],
        rate_share: float = 1,
        losses: Sequence[float] = (),
    ) -> list[float]:
        """Run or resume a stage, leave its averaged weights in `unet`, and return each update's loss.

        `preview` is called at each checkpoint, on the main process, with the averaged weights in place.
        `rate_share` scales the learning rate for this stage. `losses` are those of updates that `unet` has had already.
        """
        options, processes, parameters = self.options, self.processes, list(self.unet.parameters())
        # A smaller eps would blow the rounding error of a near-zero gradient up into a full step.
        # On MPS, some versions of the fused step ignore a scaler's word that the gradients overflowed.
        rate, fused = self.learning_rate * rate_share, processes.device.type != "mps"
        adam = torch.optim.Adam(parameters, rate, betas=(0.9, 0.99), eps=1e-6, fused=fused)
        schedule = get_linear_schedule_with_warmup(adam, min(500, updates // 20), updates)
        ema = EMAModel(parameters, options.ema_max_decay, foreach=True)
        optimizer = self._accelerator.prepare(adam)
        parts = {"unet": self.unet, "optimizer": optimizer, "schedule": schedule, "ema": ema}
        if self._accelerator.scaler is not None:
            parts["scaler"] = self._accelerator.scaler
        losses, unread = self._resume(stage, parts) or list(losses), []
        if len(losses) > updates:
            raise ValueError(f"{self._folder} has had {len(losses)} updates already; for {updates}, start a new folder")
        # A run that was made longer goes on from its place in the longer schedule.
        schedule.last_epoch, adam.param_groups[0]["lr"] = len(losses), rate * schedule.lr_lambdas[0](len(losses))

        def show(done: int) -> None:
            if processes.is_main:
                ema.store(parameters)
                ema.copy_to(parameters)
                preview(done)
                ema.restore(parameters)

        if losses:
            show(len(losses))  # the run may have stopped between its checkpoint and that one's picture
        self.unet.train()
        bar = processes.progress(stage, total=updates, initial=len(losses), unit="update")
        with bar, own_randomness(processes.device) as reseed:
            ahead = range(len(losses), updates)
            batches = self._compiling(self._batches(stage, objective.examples, ahead), len(ahead) * self._stages)
            for done, batch in enumerate(batches, len(losses) + 1):
                (dropout,) = generators_for(options.seed, [done], f"dropout {stage} {processes.index}")
                reseed(dropout.initial_seed())
                unread.append(self._update(objective, batch, optimizer))
                schedule.step()
                _average_in(ema, parameters)
                saves = done % options.checkpointing_steps == 0 or done == updates
                if saves or len(unread) == _UPDATES_BETWEEN_READS:
                    losses += self._read_losses(unread, done)
                    self._accelerator.log(
                        {f"loss/{stage}": losses[-1], "learning_rate": schedule.get_last_lr()[0]}, self._logged + done
                    )
                    bar.set_postfix(loss=f"{sum(losses[-100:]) / len(losses[-100:]):.4g}", refresh=False)
                if saves:
                    self._save(stage, parts, losses)
                    show(done)
                bar.update()
        ema.copy_to(parameters)
        self._logged += updates
        self._accelerator._optimizers.clear()
        return losses

    def _batches(self, stage: str, examples: Examples, updates: range) -> Iterator[Batch]:
        device, workers = self.processes.device, self.options.dataloader_num_workers
        share = self.global_batch // self.processes.count
        part = slice(self.processes.index * share, (self.processes.index + 1) * share)
        dataset = Updates(examples, len(examples), self.global_batch, part, self.options.seed, stage)
        on_cuda = device.type == "cuda"
        workers = 4 * on_cuda if workers is None else workers
        # Python's default would import the user's script again in each worker, and run it if it has no main guard.
        start = "fork" if workers and sys.platform == "linux" else None
        for batch in torch.utils.data.DataLoader(
            dataset, None, sampler=updates, num_workers=workers, pin_memory=on_cuda, multiprocessing_context=start
        ):
            if isinstance(batch, Exception):
                raise batch
            # The numbers that pick timesteps stay on the host, where coefficients are looked up.
            batch = {name: each if name == "uniform" else to_device_async(each, device) for name, each in batch.items()}
            if "images" in batch:
                batch["clean"] = self._codec.encode(batch.pop("images"))
            yield batch

    def _compiling(self, batches: Iterator[Batch], updates: int) -> Iterator[Batch]:
        """Times the first updates, and compiles the network if `updates` of them would repay that."""
        device = self.processes.device
        if device.type in _COMPILED_ON and self._may_compile and not is_eager():
            timer = PassTimer(device)
            while timer.is_timing and (batch := next(batches, None)) is not None:
                with timer.timing():
                    yield batch
            if self.processes.any(timer.repays_compiling(updates)):
                self._forward, self._may_compile = compiled(self._model), False
        yield from batches

    def _update(self, objective: Objective, batch: Batch, optimizer: Any) -> Tensor:
        """When memory runs out, the same batch goes through in smaller pieces, so the recipe holds."""
        while True:
            try:
                loss = self._accumulate(objective, batch)
                break
            except Exception as error:
                optimizer.zero_grad()
                if not is_out_of_memory(error):
                    if self._forward is self._model:
                        raise
                    warn_of("compilation", error)  # the backward pass is compiled only when it first runs
                    self._forward = self._model
                    continue
                # The other processes are already waiting for this one's gradients.
                if self.processes.count > 1 or self._pieces >= len(batch["noise"]):
                    raise MemoryError(
                        f"a batch of {math.ceil(len(batch['noise']) / self._pieces)} does not fit in the device's "
                        "memory; divide train_batch_size and multiply gradient_accumulation_steps by one number"
                    ) from error
                self._pieces *= 2
        self._accelerator.clip_grad_norm_(self.unet.parameters(), self.options.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def _accumulate(self, objective: Objective, batch: Batch) -> Tensor:
        accelerator, size = self._accelerator, len(batch["noise"])
        step, losses = math.ceil(size / self._pieces), []
        for start in range(0, size, step):
            piece = {name: each[start : start + step] for name, each in batch.items()}
            with accelerator.no_sync(self._model) if start + step < size else nullcontext():
                loss = objective.loss(self._network, piece) * (len(piece["noise"]) / size)
                # accelerate divides by an accumulation count of its own, which a launch flag may have set.
                accelerator.backward(loss * accelerator.gradient_accumulation_steps)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _network(self, sample: Tensor, timesteps: Tensor, class_labels: Tensor | None = None) -> Tensor:
        inputs = sample.contiguous(memory_format=self._layout)
        return self._forward(inputs, to_device_async(timesteps, sample.device), class_labels).sample

    def _read_losses(self, unread: list[Tensor], done: int) -> list[float]:
        losses = (self.processes.total(torch.stack(unread)) / self.processes.count).tolist()
        unread.clear()
        if not all(map(math.isfinite, losses)):
            raise self._diverged("loss is", done)
        return losses

    def _diverged(self, what: str, done: int) -> ValueError:
        return ValueError(
            f"the {what} not finite by update {done}; the last good checkpoint is kept in {self._folder}. "
            "Try a lower learning_rate, or mixed_precision no"
        )

    @property
    def checkpoint_file(self) -> Path:
        return self._folder / "checkpoint.pt"

    def _save(self, stage: str, parts: Mapping[str, Any], losses: list[float]) -> None:
        if not all(weight.isfinite().all() for weight in self.unet.parameters()):
            raise self._diverged("weights are", len(losses))
        if self.processes.is_main:
            state = {"format_version": checks.FORMAT_VERSION, "stage": stage, "losses": losses}
            with atomic(self.checkpoint_file) as partial, partial.open("wb") as file:
                try:
                    torch.save(state | {name: part.state_dict() for name, part in parts.items()}, file)
                except RuntimeError as error:  # how torch reports a full disk
                    raise OSError(str(error.__context__ or error)) from error
                file.flush()
                os.fsync(file.fileno())

    def _resume(self, stage: str, parts: Mapping[str, Any]) -> list[float]:
        self.processes.wait()
        if not self.checkpoint_file.exists():
            return []
        try:
            state = torch.load(self.checkpoint_file, "cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(f"{self.checkpoint_file} is damaged; delete it to start this stage again") from error
        checks.readable_format(self.checkpoint_file, state.get("format_version"))
        if state["stage"] != stage:
            return []
        for name, part in parts.items():
            part.load_state_dict(state[name])
        parts["ema"].to(self.processes.device)
        return state["losses"]


def _average_in(ema: Any, parameters: list[Tensor]) -> None:
    """`ema.step`, in one pass over the weights and with no copy of them."""
    ema.optimization_step += 1
    get_ema_multi_avg_fn(ema.get_decay(ema.optimization_step))(ema.shadow_params, parameters, None)


def _mixed_precision(asked: str, device: torch.device, is_large: bool) -> str:
    if asked == "fp16" and device.type == "cpu":
        raise ValueError("mixed_precision fp16 needs a GPU; use bf16 on a CPU")
    if asked != "auto":
        return asked
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        return launched
    pays = device.type == "cuda" or (device.type == "cpu" and is_large)
    return {torch.bfloat16: "bf16", torch.float16: "fp16", None: "no"}[native_half(device)] if pays else "no"
