"""`ddim-ext train`: DDPM training of a `UNet2DModel`."""

import statistics
from functools import partial
from typing import Any

import torch
from diffusers import UNet2DModel

from ddim_ext.checkpoints import Checkpoint, fingerprint
from ddim_ext.jobs import cards
from ddim_ext.jobs.images import ImageSet, Survey, open_images
from ddim_ext.jobs.processes import Processes
from ddim_ext.jobs.storage import write_image, write_pipeline
from ddim_ext.jobs.training import results
from ddim_ext.jobs.training.data import TrainingImages
from ddim_ext.jobs.training.loop import Trainer
from ddim_ext.jobs.training.objectives import Denoising
from ddim_ext.options import TrainOptions, job
from ddim_ext.pipeline import GeneralizedDDIMPipeline
from ddim_ext.sampling import DEFAULT_STEPS
from ddim_ext.schedulers.config import MODEL_KEYS
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler

_WIDTHS = {"tiny": (16, 32, 32), "small": (32, 64, 64), "base": (128, 256, 256, 256)}
_LARGEST_DEFAULT_SIDE = 256
# 1024 timesteps halve evenly, and v-prediction stays accurate at every noise level, so the result distills well.
_NEW_SCHEDULE = {"num_train_timesteps": 1024, "beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}


@job(TrainOptions)
def train(options: TrainOptions) -> results.TrainingResult:
    """Train, or resume, and leave a diffusers pipeline with its card in `output_dir`."""
    processes = Processes(options.device)
    images = open_images(options.dataset_name, options.image_column, options.split)
    survey = images.survey()
    base = None if options.model is None else Checkpoint(options.model)
    if base and (options.resolution or options.class_conditional):
        raise ValueError("resolution and class_conditional shape a new network; a checkpoint keeps its own")
    unet = base.load_unet() if base else _new_unet(images, survey, options)
    if unet.config.out_channels != unet.config.in_channels:
        raise ValueError(f"{options.model} also predicts a variance, which DDPM's loss would leave untrained")
    kind: dict[str, Any] = {"prediction_type": options.prediction_type} if options.prediction_type else {}
    ode = ProbabilityFlowScheduler.from_config(base.scheduler_config() if base else _NEW_SCHEDULE, **kind)
    forward = GeneralizedDDIMScheduler.from_config(ode.config)
    objective = Denoising(TrainingImages(images, survey.channels, unet.config, options), forward)

    trainer = Trainer(unet, options, processes, rate=5e-5 if base else 2e-4)
    recipe = {"updates": options.max_train_steps, "prediction_type": ode.config.prediction_type}
    start = {"weights": fingerprint(unet), "schedule": {key: ode.config[key] for key in MODEL_KEYS}}
    data = {"images": survey.digest, "shape": objective.examples.shape, "label_column": options.label_column}
    with trainer.run({"job": "train", **start, **data, **recipe}) as folder:
        if not processes.any((folder / results.REPORT_FILE).exists()):
            preview = partial(results.write_preview, folder, "update", unet, ode, trainer.precision)
            curve = results.loss_curve(trainer.fit("training", objective, options.max_train_steps, preview))
            if processes.is_main:
                figures = {"updates": options.max_train_steps, "loss": curve[-1][1]}
                write_pipeline(folder, GeneralizedDDIMPipeline(unet, ode))
                write_image(folder / cards.CARD_PICTURE, results.sample_sheet(unet, ode, trainer.precision))
                results.write_loss_plot(folder, {"training": curve})
                cards.write_card(
                    folder,
                    title=f"DDPM trained on {cards.public_name(options.dataset_name)}",
                    base=base,
                    dataset=options.dataset_name,
                    usage=cards.usage_snippet(
                        min(DEFAULT_STEPS, len(ode)), bool(unet.config.num_class_embeds), plain=False
                    ),
                    recipe={"parameters": unet.num_parameters(), "images": len(images), **recipe, **trainer.recipe},
                    figures=[figures],
                    method="The loss is the mean squared error over the last hundredth of training.",
                )
                results.write_report(folder, figures=figures, losses=curve)
            processes.wait()
    figures = results.read_report(folder)["figures"]
    return results.TrainingResult(folder, [figures], trainer.pushed_url)


def _new_unet(images: ImageSet, survey: Survey, options: TrainOptions) -> Any:
    height, width = (options.resolution,) * 2 if options.resolution else _natural_size(images, survey)
    # Halve while both sides allow it: through the size's own widths, and on down to about 8 pixels.
    wanted, widths = _WIDTHS[options.model_size], [_WIDTHS[options.model_size][0]]
    while height % (factor := 2 ** len(widths)) == width % factor == 0 and (
        len(widths) < len(wanted) or min(height, width) // factor >= 8
    ):
        widths.append(wanted[min(len(widths), len(wanted) - 1)])
    is_base = options.model_size == "base"
    attends = [is_base and 8 < min(height, width) // 2**level <= 16 for level in range(len(widths))]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.seed)
        return UNet2DModel(
            sample_size=height if height == width else (height, width),
            in_channels=survey.channels,
            out_channels=survey.channels,
            block_out_channels=widths,
            layers_per_block=2 if is_base else 1,
            norm_num_groups=32 if is_base else 8,
            attention_head_dim=None,
            dropout=0.1 if is_base else 0.0,
            down_block_types=["AttnDownBlock2D" if each else "DownBlock2D" for each in attends],
            up_block_types=["AttnUpBlock2D" if each else "UpBlock2D" for each in reversed(attends)],
            num_class_embeds=max(images.labels(options.label_column)) + 1 if options.class_conditional else None,
        )


def _natural_size(images: ImageSet, survey: Survey) -> tuple[int, int]:
    """The images' one size if a UNet can halve it twice, or else a square near their typical shorter side."""
    _, height, width = images.pixels(0).shape
    if len(survey.sizes) == 1 and max(height, width) <= _LARGEST_DEFAULT_SIDE and height % 4 == width % 4 == 0:
        return height, width
    typical = statistics.median_low(min(size) for size in survey.sizes.elements())
    side = min(_LARGEST_DEFAULT_SIDE, max(8, typical - typical % 8))
    return side, side
