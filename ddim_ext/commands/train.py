"""`ddim-ext train`: DDPM training of a `UNet2DModel`."""

from functools import partial
from pathlib import Path
from typing import Any

from diffusers import DDPMScheduler

from ddim_ext.core.families.ddpm import require_ddpm
from ddim_ext.data.images import ImageSet
from ddim_ext.data.sources import open_images
from ddim_ext.io import cards
from ddim_ext.io.runs import begun_with
from ddim_ext.io.storage import write_image, write_pipeline
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.models.classes import Classes
from ddim_ext.models.identity import model_identity
from ddim_ext.options import TrainOptions, job
from ddim_ext.pipeline import GeneralizedDDIMPipeline, pipeline_of
from ddim_ext.runtime.processes import Processes
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.schedulers.probability_flow import ProbabilityFlowScheduler
from ddim_ext.schedulers.steps import DEFAULT_STEPS
from ddim_ext.specs import default_solver
from ddim_ext.training import results
from ddim_ext.training.architectures import new_unet
from ddim_ext.training.data import TrainingImages
from ddim_ext.training.denoising import Denoising
from ddim_ext.training.loop import Trainer

# 1024 timesteps halve evenly, and v-prediction stays accurate at every noise level, so the result distills well.
_NEW_SCHEDULE = {"num_train_timesteps": 1024, "beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}
_LABEL_DROPOUT = 0.1


@job(TrainOptions)
def train(options: TrainOptions) -> results.TrainingResult:
    """Train, or resume, and leave a diffusers pipeline with its card in `output_dir`."""
    processes = Processes(options.device)
    images = open_images(options.dataset_name, options)
    survey = images.survey()
    base = None if options.model is None else Checkpoint(options.model)
    if base and (options.resolution or options.class_conditional):
        raise ValueError("resolution and class_conditional shape a new network; a checkpoint keeps its own")
    dropout = _label_dropout(options)
    unet, autoencoder = (
        (base.load_unet(), base.load_autoencoder()) if base else (new_unet(images, survey, options, dropout > 0), None)
    )
    if unet.config.out_channels != unet.config.in_channels:
        raise ValueError(f"{options.model} also predicts a variance, which DDPM's loss would leave untrained")
    _name_classes(unet, images, options.label_column)
    classes, config = (
        Classes.of_model(unet.config),
        base.model_config() if base else DDPMScheduler(**_NEW_SCHEDULE).config,
    )
    has_null_class = classes is not None and classes.null_row is not None
    if options.label_dropout and not has_null_class:
        raise ValueError("label_dropout needs class_conditional, or a model that records a null class")
    solver = default_solver(config)
    kind: dict[str, Any] = {"prediction_type": options.prediction_type} if options.prediction_type else {}
    require_ddpm(solver.family, "train")
    ode = ProbabilityFlowScheduler.from_config(config, **kind, bounded_data=solver.config.bounded_data)
    pipe = pipeline_of(unet, ode, autoencoder and autoencoder.to(processes.device))
    examples = TrainingImages(images, survey, unet.config, pipe.codec, options, dropout)
    objective = Denoising(examples, GeneralizedDDIMScheduler.from_config(ode.config))

    trainer, updates = (
        Trainer(unet, pipe.codec, options, processes, rate=5e-5 if base else 2e-4),
        options.max_train_steps,
    )
    recipe = {
        "updates": updates,
        "prediction_type": ode.config.prediction_type,
        "label_dropout": dropout if has_null_class else None,
    }
    start = model_identity(unet, ode.model_options, vqvae=autoencoder)
    with trainer.run({"job": "train", **start, **examples.identity, "shape": examples.shape, **recipe}) as folder:
        is_whole = all((folder / name).exists() for name in (results.REPORT_FILE, "model_index.json", "unet"))
        losses = results.losses_from(results.read_report(folder)["losses"]) if processes.any(is_whole) else []
        if len(losses) != updates:
            if losses:
                unet.load_state_dict(Checkpoint(folder).load_unet().state_dict())  # for want of a checkpoint
                recipe["continued from update"] = len(losses)
            preview = partial(results.write_preview, folder, "update", unet, ode, trainer.precision, autoencoder)
            curve = results.loss_curve(trainer.fit("training", objective, updates, preview, losses=losses))
            if processes.is_main:
                stated = {"parameters": unet.num_parameters(), "images": len(images), **recipe, **trainer.recipe}
                _publish(folder, pipe, trainer.precision, base, options.dataset_name, stated, curve)
            processes.wait()
    return results.TrainingResult(folder, [results.read_report(folder)["figures"]], trainer.pushed_url)


def _label_dropout(options: TrainOptions) -> float:
    if options.label_dropout is not None:
        return options.label_dropout
    begun = begun_with(options.output_dir)
    return _LABEL_DROPOUT if begun is None else begun.get("label_dropout") or 0


def _publish(
    folder: Path,
    pipe: GeneralizedDDIMPipeline,
    precision: str,
    base: Checkpoint | None,
    dataset: str,
    recipe: dict[str, Any],
    curve: list[tuple[float, float]],
) -> None:
    figures, classes, steps = (
        {"updates": recipe["updates"], "loss": curve[-1][1]},
        pipe.classes,
        min(DEFAULT_STEPS, len(pipe.scheduler)),
    )
    guidance: dict[str, Any] = {"guidance_scale": 2.0} if recipe["label_dropout"] else {}
    write_pipeline(folder, pipe)
    write_image(
        folder / cards.CARD_PICTURE, results.sample_sheet(pipe.unet, pipe.scheduler, precision, pipe.autoencoder)
    )
    results.write_loss_plot(folder, {"training": curve})
    cards.write_card(
        folder,
        title=f"DDPM trained on {cards.public_name(dataset)}",
        base=base,
        dataset=dataset,
        usage=cards.usage_snippet(steps, classes, **guidance),
        plain_usage=cards.plain_snippet(steps, classes, pipe.autoencoder is not None),
        classes=classes,
        recipe=recipe,
        figures=[figures],
        method="The loss is the mean squared error over the last hundredth of training.",
    )
    results.write_report(folder, figures=figures, losses=curve)


def _name_classes(unet: Any, images: ImageSet, label_column: str) -> None:
    """A checkpoint whose classes have no names takes those of data that has them all."""
    own = Classes.of_model(unet.config)
    if own and own.names is None:
        labels = images.labels(label_column)
        found = Classes.of_data(labels)
        if list(found.numbers) == list(own.numbers) and found.match(labels, "") == own.match(labels, images.source):
            unet.register_to_config(**found.config)
