"""Training batches as a pure function of the seed and the update's number.

Every process draws the whole global batch's random numbers and keeps its slice. A run therefore
resumes with no saved random state, and gives the same weights on any number of processes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.data.fitted import FittedImages
from ddim_ext.data.images import ImageSet, Survey
from ddim_ext.models.classes import Classes
from ddim_ext.models.codecs import Codec
from ddim_ext.models.unets import sample_shape
from ddim_ext.options import LoopOptions

type Batch = dict[str, Tensor]


class Draw(NamedTuple):
    """One process's part of an update."""

    indices: list[int]
    uniform: Tensor
    """Spread evenly over [0, 1) across the global batch, which steadies the choice of timesteps."""
    generators: list[torch.Generator]


class Examples(Protocol):
    """What batches are made from. It is sent to loader workers, so it holds no network."""

    def __len__(self) -> int: ...

    def __call__(self, draw: Draw) -> Batch: ...


@dataclass
class Updates(torch.utils.data.Dataset):
    """Item k is this process's part of update k."""

    make_batch: Callable[[Draw], Batch]
    num_examples: int
    global_batch: int
    part: slice
    seed: int
    stage: str
    _orders: dict[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, update: int) -> Batch | Exception:
        first = update * self.global_batch
        positions = range(first, first + self.global_batch)[self.part]
        generator = generators_for(self.seed, [update], f"timesteps {self.stage}")[0]
        strata = torch.randperm(self.global_batch, generator=generator)
        uniform = (strata + torch.rand(self.global_batch, generator=generator, dtype=torch.float64)) / self.global_batch
        generators = generators_for(self.seed, positions, f"noise {self.stage}")
        try:
            return self.make_batch(Draw([self._example(each) for each in positions], uniform[self.part], generators))
        except (ValueError, OSError) as error:
            return error  # raised by the loop, because a worker would bury the message in a traceback

    def _example(self, position: int) -> int:
        epoch, offset = divmod(position, self.num_examples)
        if epoch not in self._orders:
            generator = generators_for(self.seed, [epoch], f"order {self.stage}")[0]
            self._orders = {epoch: torch.randperm(self.num_examples, generator=generator)}
        return int(self._orders[epoch][offset])


class TrainingImages:
    """Images fitted to a network, each with a noise and a number that picks its timestep."""

    def __init__(
        self,
        images: ImageSet,
        survey: Survey,
        unet_config: Any,
        codec: Codec,
        options: LoopOptions,
        label_dropout: float = 0,
    ) -> None:
        self.shape = sample_shape(unet_config)
        image_shape = codec.image_shape(self.shape)
        if (survey.channels == 1) != (image_shape[0] <= 2):
            kind = "greyscale" if survey.channels == 1 else "in colour"
            raise ValueError(f"the images are {kind}, but the model has {image_shape[0]} channels")
        self._count, self._flips, self._label_dropout = len(images), options.random_flip, label_dropout
        self._images, classes = FittedImages(images, survey, image_shape), Classes.of_model(unet_config)
        numbers = classes.match(images.labels(options.label_column), images.source) if classes else None
        self._labels = classes.rows_of(numbers) if classes else None
        self._null_row = classes.null_row if classes else None
        self.identity = images.identity(survey, options.label_column, numbers)
        images.announce(classes, numbers or ())

    def __len__(self) -> int:
        return self._count

    def __call__(self, draw: Draw) -> Batch:
        images = self._images.batch(draw.indices)
        batch = {"noise": draw_noise(draw.generators, self.shape), "uniform": draw.uniform}
        if self._flips:
            images = images.flip(-1).where(draw_noise(draw.generators, (1, 1, 1)) > 0, images)
        if self._labels is not None:
            batch["labels"] = self._labels[draw.indices]
        if self._label_dropout and self._null_row is not None:
            chances = torch.cat([torch.rand(1, generator=each) for each in draw.generators])
            batch["labels"] = batch["labels"].masked_fill(chances < self._label_dropout, self._null_row)
        return batch | {"images": images}
