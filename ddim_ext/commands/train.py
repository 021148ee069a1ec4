"""`ddim-ext train`: DDPM training of a `UNet2DModel`."""

from functools import partial
from typing import Any

from diffusers import DDPMScheduler

from ddim_ext.core.families.ddpm import require_ddpm
from ddim_ext.io import cards
from ddim_ext.io.images import open_images
from ddim_ext.io.storage import write_image, write_pipeline
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.models.identity import fingerprint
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
    images = open_images(options.dataset_name, options.image_column, options.split)
    survey = images.survey()
    base = None if options.model is None else Checkpoint(options.model)
    if base and (options.resolution or options.class_conditional):
        raise ValueError("resolution and class_conditional shape a new network; a checkpoint keeps its own")
    unet = base.load_unet() if base else new_unet(images, survey, options)
    if unet.config.out_channels != unet.config.in_channels:
        raise ValueError(f"{options.model} also predicts a variance, which DDPM's loss would leave untrained")
    kind: dict[str, Any] = {"prediction_type": options.prediction_type} if options.prediction_type else {}
    config = base.scheduler_config() if base else DDPMScheduler(**_NEW_SCHEDULE).config
    require_ddpm(ProbabilityFlowScheduler.default_for(config).family, "train")
    ode = ProbabilityFlowScheduler.from_config(config, **kind, bounded_data=True)
    forward = GeneralizedDDIMScheduler.from_config(ode.config)
    objective = Denoising(TrainingImages(images, survey.channels, unet.config, options), forward)

    trainer = Trainer(unet, options, processes, rate=5e-5 if base else 2e-4)
    recipe = {"updates": options.max_train_steps, "prediction_type": ode.config.prediction_type}
    start = {"weights": fingerprint(unet), "schedule": results.schedule_settings(ode)}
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
