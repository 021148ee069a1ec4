"""`ddim-ext train`: DDPM training of a `UNet2DModel`."""

from functools import partial
from typing import Any

from diffusers import DDPMScheduler

from ddim_ext.core.families.ddpm import require_ddpm
from ddim_ext.data.images import ImageSet
from ddim_ext.data.sources import open_images
from ddim_ext.io import cards
from ddim_ext.io.storage import write_image, write_pipeline
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.models.classes import Classes
from ddim_ext.models.identity import model_identity
from ddim_ext.options import TrainOptions, job
from ddim_ext.pipeline import GeneralizedDDIMPipeline
from ddim_ext.runtime.processes import Processes
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.steps import DEFAULT_STEPS
from ddim_ext.training import results
from ddim_ext.training.architectures import new_unet
from ddim_ext.training.data import TrainingImages
from ddim_ext.training.denoising import Denoising
from ddim_ext.training.loop import Trainer

# 1024 timesteps halve evenly, and v-prediction stays accurate at every noise level, so the result distills well.
_NEW_SCHEDULE = {"num_train_timesteps": 1024, "beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}


@job(TrainOptions)
def train(options: TrainOptions) -> results.TrainingResult:
    """Train, or resume, and leave a diffusers pipeline with its card in `output_dir`."""
    processes = Processes(options.device)
    images = open_images(options.dataset_name, options)
    survey = images.survey()
    base = None if options.model is None else Checkpoint(options.model)
    if base and (options.resolution or options.class_conditional):
        raise ValueError("resolution and class_conditional shape a new network; a checkpoint keeps its own")
    unet = base.load_unet() if base else new_unet(images, survey, options)
    if unet.config.out_channels != unet.config.in_channels:
        raise ValueError(f"{options.model} also predicts a variance, which DDPM's loss would leave untrained")
    _name_classes(unet, images, options.label_column)
    kind: dict[str, Any] = {"prediction_type": options.prediction_type} if options.prediction_type else {}
    config = base.model_config() if base else DDPMScheduler(**_NEW_SCHEDULE).config
    require_ddpm(ProbabilityFlowScheduler.default_for(config).family, "train")
    ode = ProbabilityFlowScheduler.from_config(config, **kind, bounded_data=True)
    forward = GeneralizedDDIMScheduler.from_config(ode.config)
    objective = Denoising(TrainingImages(images, survey, unet.config, options), forward)

    trainer = Trainer(unet, options, processes, rate=5e-5 if base else 2e-4)
    recipe = {"updates": options.max_train_steps, "prediction_type": ode.config.prediction_type}
    data = objective.examples.identity | {"shape": objective.examples.shape}
    with trainer.run({"job": "train", **model_identity(unet, ode.model_options), **data, **recipe}) as folder:
        earlier = results.read_report(folder) if processes.any((folder / results.REPORT_FILE).exists()) else None
        if earlier is None or earlier["figures"]["updates"] < options.max_train_steps:
            losses = []
            if earlier is not None:
                # A checkpoint replaces these, unless it was deleted.
                unet.load_state_dict(Checkpoint(folder).load_unet().state_dict())
                losses, recipe["continued from update"] = (
                    results.losses_from(earlier["losses"]),
                    earlier["figures"]["updates"],
                )
            preview = partial(results.write_preview, folder, "update", unet, ode, trainer.precision)
            curve = results.loss_curve(
                trainer.fit("training", objective, options.max_train_steps, preview, losses=losses)
            )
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
                    usage=cards.usage_snippet(min(DEFAULT_STEPS, len(ode)), Classes.of_model(unet.config), plain=False),
                    recipe={"parameters": unet.num_parameters(), "images": len(images), **recipe, **trainer.recipe},
                    figures=[figures],
                    method="The loss is the mean squared error over the last hundredth of training.",
                )
                results.write_report(folder, figures=figures, losses=curve)
            processes.wait()
    figures = results.read_report(folder)["figures"]
    return results.TrainingResult(folder, [figures], trainer.pushed_url)


def _name_classes(unet: Any, images: ImageSet, label_column: str) -> None:
    """A checkpoint whose classes have no names takes those of data that has them all."""
    own = Classes.of_model(unet.config)
    if own and own.names is None:
        labels = images.labels(label_column)
        found = Classes.of_data(labels)
        if list(found.numbers) == list(own.numbers) and found.match(labels, "") == own.match(labels, images.source):
            unet.register_to_config(**found.config)
