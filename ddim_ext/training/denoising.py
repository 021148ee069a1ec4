"""DDPM's loss (Ho et al., arXiv 2006.11239)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ddim_ext.core.denoiser import NetworkCall
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.training.data import Batch, TrainingImages


@dataclass
class Denoising:
    """The squared error of the network's own prediction type."""

    examples: TrainingImages
    scheduler: GeneralizedDDIMScheduler

    def loss(self, network: NetworkCall, batch: Batch) -> Tensor:
        clean, noise = batch["clean"], batch["noise"]
        timesteps = (batch["uniform"] * len(self.scheduler)).long()
        output = network(self.scheduler.add_noise(clean, noise, timesteps), timesteps, batch.get("labels"))
        kind = self.scheduler.config.prediction_type
        if kind == "v_prediction":
            return F.mse_loss(output, self.scheduler.get_velocity(clean, noise, timesteps))
        return F.mse_loss(output, noise if kind == "epsilon" else clean)
