"""DDIM for any η, and its σ̂ variant."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import process
from ddim_ext.core.process import Level
from ddim_ext.schedulers.base import (
    LEARNED_VARIANCES,
    BaseScheduler,
    Row,
    Table,
    Timestep,
    as_row,
    combine,
    host_value,
    remembering,
)


class GeneralizedDDIMScheduler(BaseScheduler):
    """The samplers of Song et al. (arXiv 2010.02502), from deterministic DDIM to DDPM.

    Args:
        eta: 0 (the default) is deterministic and 1 is DDPM. It lives in the config, so it also
            holds in pipelines that pass none, or pass 0 unasked.
        sigma_hat: DDPM with its larger variance. It implies `eta=1`.
        timestep_spacing: `trailing`, `leading`, `linspace`, `quadratic`, `karras`, `exponential` or `auto`.
        set_alpha_to_one: whether the last step lands on the clean image, or on timestep 0.
        distilled_steps: for a student, the step count that it was trained for.
        **options: the noise schedule, prediction type and clipping, as in `BaseScheduler`.
    """

    # `model_index.json` records this, so it must outlast any move of the file.
    __module__ = "ddim_ext"
    _also_inherits = ("clip_sample", "set_alpha_to_one")

    def __init__(
        self,
        *,
        eta: float | None = None,
        sigma_hat: bool = False,
        timestep_spacing: str = "trailing",
        set_alpha_to_one: bool = True,
        distilled_steps: int | None = None,
        **options: Any,
    ) -> None:
        checks.flag("sigma_hat", sigma_hat)
        checks.flag("set_alpha_to_one", set_alpha_to_one)
        if distilled_steps is not None:
            checks.whole_number("distilled_steps", distilled_steps, 1)
        sampler_options = {
            "eta": float(sigma_hat) if eta is None else eta,
            "sigma_hat": sigma_hat,
            "timestep_spacing": timestep_spacing,
            "set_alpha_to_one": set_alpha_to_one,
            "distilled_steps": distilled_steps,
        }
        super().__init__(sampler_options, **options)
        if self.is_variance_exploding:
            raise ValueError("a variance-exploding checkpoint has no eta; sample it with ProbabilityFlowScheduler")
        self._use_grid(self.timesteps)

    @property
    def distilled_steps(self) -> int | None:
        return self.config.distilled_steps

    @remembering
    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Choose the grid: `num_inference_steps` entries, or exactly the falling `timesteps` given."""
        grid = self._choose_grid(num_inference_steps, timesteps)
        if grid.is_floating_point():
            raise ValueError("timesteps must be whole numbers; ProbabilityFlowScheduler takes fractional ones")
        self.num_inference_steps = len(grid)
        self.timesteps = grid.to(device)
        self._use_grid(grid)

    def _use_grid(self, grid: Tensor) -> None:
        # Every training timestep gets a row, which lands on the next grid entry below it.
        landings = torch.cat([torch.tensor([-1 if self.config.set_alpha_to_one else 0]), grid.flip(0)])
        self._next = landings[torch.searchsorted(landings[1:], torch.arange(len(self)))]
        self._tables = {self.config.eta: self._build_table(self.config.eta)}

    def _build_table(self, eta: float) -> Table:
        checks.number("eta", eta, 0, 1)
        if self.config.sigma_hat and eta != 1:
            raise ValueError(f"sigma_hat=True is a variant of eta=1; got eta={eta}")
        start, end = self.levels, self.level_at(self._next)
        step = process.posterior(start, end, eta)
        large = process.transition_std(start, end)
        adds_noise = (step.std > 0).double()
        columns = [
            *process.clean_weights(self.config.prediction_type, start),
            step.noisy_weight,
            step.clean_weight,
            large * adds_noise if self.config.sigma_hat else step.std,
            process.posterior(start, end, 1).std ** 2,
            large**2,
            eta * adds_noise,
        ]
        return Table(torch.stack(columns, dim=-1))

    def _row(self, timestep: Timestep, sample: Tensor, eta: float) -> Row:
        if eta not in self._tables:
            self._tables[eta] = self._build_table(eta)
        table, index = self._tables[eta], host_value(timestep)
        if index is None:
            indices = process.sent(torch.as_tensor(timestep), sample.device).long().flatten()
            return as_row(table.beside(sample).index_select(0, indices), sample)
        if not 0 <= index < len(table.on_host) or index % 1:
            raise ValueError(f"timestep must be a whole number from 0 to {len(self) - 1}; got {index}")
        return table.on_host[int(index)]

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Move to the next grid entry, from one timestep or from one for each sample.

        A non-zero `eta` overrides the configured one. ε̂ always follows the clipped x̂₀, so
        `use_clipped_model_output` has no effect.
        """
        config = self.config
        eta = eta or config.eta
        row = self._row(timestep, sample, eta)
        state, clean = self._estimate_clean(row[:2], sample, model_output)
        terms = [state, clean]
        if eta:
            if variance_noise is None:
                variance_noise = randn_tensor(sample.shape, generator, sample.device, sample.dtype)
            terms.append(variance_noise)
            if (
                config.variance_type in LEARNED_VARIANCES
                and not config.sigma_hat
                and model_output.shape != sample.shape
            ):
                small, large, scale = (torch.as_tensor(value, dtype=state.dtype) for value in row[5:])
                spread = model_output[:, sample.shape[1] :].to(state.dtype)
                row = [*row[:4], scale * process.learned_variance(config.variance_type, spread, small, large).sqrt()]
        return self._output(combine(row[2:], terms), clean, sample.dtype, return_dict)

    def posterior(
        self,
        original_samples: Tensor,
        sample: Tensor,
        timestep: Timestep,
        prev_timestep: Timestep | None = None,
        eta: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The mean and variance of q(x_s | x_t, x₀). The variance broadcasts over the batch.

        `prev_timestep` is s, by default the next grid entry; −1 is the clean image.
        """
        eta = self.config.eta if eta is None else eta
        checks.number("eta", eta, 0, 1)
        start = self.level_at(timestep)
        end: Level = self.level_at(
            self._next[torch.as_tensor(timestep).cpu()] if prev_timestep is None else prev_timestep
        )
        if (end.sigma > start.sigma).any():
            raise ValueError("prev_timestep must not be above timestep")
        noisy_weight, clean_weight, std = (process.per_sample(v, sample) for v in process.posterior(start, end, eta))
        return noisy_weight * sample + clean_weight * original_samples, std**2
