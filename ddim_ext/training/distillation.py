"""Takes a teacher through the stages of a method, and reports and saves each student."""

import math
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

from diffusers import UNet2DModel
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ddim_ext.core.families.ddpm import require_ddpm
from ddim_ext.core.metrics import pixel_error
from ddim_ext.data.sources import open_images
from ddim_ext.io import cards, pixels, reports
from ddim_ext.io.storage import write_image, write_pipeline
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.models.classes import Classes
from ddim_ext.options import MAX_IMAGES, DistillOptions, RuntimeOptions
from ddim_ext.pipeline import pipeline_of
from ddim_ext.runtime.network import Network
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_unet_sampler
from ddim_ext.schedulers.generalized_ddim import GeneralizedDDIMScheduler
from ddim_ext.specs import default_solver
from ddim_ext.training import results
from ddim_ext.training.data import TrainingImages
from ddim_ext.training.halving import Halving
from ddim_ext.training.loop import Objective, Trainer
from ddim_ext.training.students import plan_students, trainable_copy
from ddim_ext.training.trajectory import TeacherPaths, Trajectory

_HELD_OUT = "held out"
_PICTURES = 8


class Distillation:
    def __init__(self, options: DistillOptions) -> None:
        self.options, self.processes = options, Processes(options.device)
        self.halves = options.method == "progressive"
        if self.halves and options.dataset_name is None:
            raise ValueError("the progressive method needs dataset_name; the trajectory method needs no data")
        exact = RuntimeOptions(seed=options.seed, precision="fp32")  # the cheapest to set up; the trainer's follows
        self.teacher = open_unet_sampler(options.teacher, exact, self.processes.device)
        require_ddpm(self.teacher.pipe.scheduler.family, "distill")
        config, codec, self.autoencoder = (
            self.teacher.model_config,
            self.teacher.pipe.codec,
            self.teacher.pipe.autoencoder,
        )
        self.ddim = GeneralizedDDIMScheduler.from_config(
            config,
            eta=0,
            sigma_hat=False,
            timestep_spacing="trailing",
            bounded_data=default_solver(config).config.bounded_data,
        )
        self.schedulers = plan_students(self.ddim, options)
        self.student = trainable_copy(self.teacher.pipe.unet)
        passes = 1 if self.halves else options.target_steps
        self.trainer = Trainer(self.student, codec, options, self.processes, 1e-4, passes, len(self.schedulers))
        self.teacher.pipe.precision = self.trainer.precision

        self.recipe: dict[str, Any] = {
            "method": options.method,
            "stages": ", ".join(str(each.default_steps) for each in self.schedulers),
            "steps_per_stage": options.steps_per_stage,
            "top_timestep": len(self.schedulers[0]) - 1,
        }
        self.settings: dict[str, Any] = {"job": "distill", **self.teacher.identity}
        self.settings |= {"teacher_clips": self.ddim.config.clip_sample, "num_eval_images": options.num_eval_images}
        self.settings |= self.teacher.reference_settings()
        if self.halves:
            images = open_images(str(options.dataset_name), options)
            self.images = TrainingImages(images, images.survey(), self.student.config, codec, options)
            self.settings |= self.images.identity
        else:
            seen = options.steps_per_stage * self.trainer.global_batch
            self.recipe["num_paths"] = options.num_paths or min(MAX_IMAGES, math.ceil(seen / 4))

    def run(self) -> results.TrainingResult:
        processes = self.processes
        with self.trainer.run(self.settings | self.recipe) as folder:
            converged = self.teacher.converged_images(folder, processes, self.options.num_eval_images, _HELD_OUT)
            previous, finished = None, {}
            for scheduler in self.schedulers:
                stage = folder / "stages" / f"steps-{scheduler.default_steps}"
                if not processes.any((stage / results.REPORT_FILE).exists()):
                    self._run_stage(folder, stage, scheduler, previous, converged)
                previous, finished[stage.name] = stage, results.read_report(stage)
            figures = [report["figures"] for report in finished.values()]
            if processes.is_main and not (folder / results.REPORT_FILE).exists():
                self._publish(
                    folder, Checkpoint(stage).load_unet(), scheduler, figures, Image.open(stage / cards.CARD_PICTURE)
                )
                results.write_loss_plot(folder, {name: report["losses"] for name, report in finished.items()})
                results.write_report(folder, figures=figures)
                shutil.rmtree(folder / "paths", ignore_errors=True)
        return results.TrainingResult(folder, figures, self.trainer.pushed_url)

    def _run_stage(
        self, folder: Path, stage: Path, scheduler: GeneralizedDDIMScheduler, previous: Path | None, converged: Tensor
    ) -> None:
        objective = self._objective(folder, scheduler, previous)
        preview = partial(
            results.write_preview, folder, stage.name, self.student, scheduler, self.trainer.precision, self.autoencoder
        )
        # A student of many steps starts close to its target, and a full rate would only shake it.
        rate_share = min(1, 2 / scheduler.config.distilled_steps) ** 0.5 if self.halves else 1
        losses = self.trainer.fit(stage.name, objective, self.options.steps_per_stage, preview, rate_share)
        figures, picture = self._measure(scheduler, converged)
        if self.processes.is_main:
            stage.mkdir(parents=True, exist_ok=True)
            self._publish(stage, self.student, scheduler, [figures], picture)
            results.write_report(stage, figures=figures, losses=results.loss_curve(losses))
            tqdm.write(", ".join(f"{name} {value:.3g}" for name, value in figures.items()), sys.stderr)
        self.processes.wait()

    def _objective(self, folder: Path, scheduler: GeneralizedDDIMScheduler, previous: Path | None) -> Objective:
        if not self.halves:
            scheduler.set_timesteps(self.options.target_steps)
            count = self.recipe["num_paths"]
            return Trajectory(
                TeacherPaths(folder / "paths", self.teacher, scheduler.timesteps, count, self.processes), scheduler
            )
        if previous is None:
            return Halving(self.images, self.teacher.pipe.network, scheduler, whole=self.ddim)
        # From the saved stage, so that a resumed run and an unbroken one start alike.
        teacher = Checkpoint(previous).load_unet().to(self.processes.device)
        self.student.load_state_dict(teacher.state_dict())
        return Halving(self.images, Network(teacher, self.trainer.precision, len(scheduler)), scheduler)

    def _measure(self, scheduler: GeneralizedDDIMScheduler, converged: Tensor) -> tuple[dict[str, Any], Image.Image]:
        steps = scheduler.config.distilled_steps
        student, teacher = self.teacher.variant(scheduler, steps), self.teacher.variant(self.ddim, steps)
        student.pipe.unet = self.student
        student_images, teacher_images = (
            each.gathered(self.processes, len(converged), _HELD_OUT) for each in (student, teacher)
        )
        errors = {
            "student error": 2 * pixel_error(student_images, converged),
            "teacher error": 2 * pixel_error(teacher_images, converged),
        }
        rows = {
            "teacher, converged": converged,
            f"{steps}-step student": student_images,
            f"teacher, {steps}-step DDIM": teacher_images,
        }
        return {"steps": steps, **errors}, reports.labelled_rows(
            {k: pixels.quantize(v[:_PICTURES]) for k, v in rows.items()}
        )

    def _publish(
        self, folder: Path, unet: UNet2DModel, scheduler: Any, figures: list[dict[str, Any]], picture: Image.Image
    ) -> None:
        steps, options, classes = scheduler.default_steps, self.options, Classes.of_model(unet.config)
        write_pipeline(folder, pipeline_of(unet, scheduler, self.autoencoder))
        write_image(folder / cards.CARD_PICTURE, picture)
        cards.write_card(
            folder,
            title=f"{steps}-step student of {cards.public_name(options.teacher)}",
            base=self.teacher.checkpoint,
            dataset=options.dataset_name if self.halves else None,
            usage=cards.usage_snippet(steps, classes),
            plain_usage=cards.plain_snippet(steps, classes, self.autoencoder is not None),
            classes=classes,
            recipe=self.recipe | self.trainer.recipe,
            figures=figures,
            method=(
                f"Error is the RMSE on [−1, 1] to the teacher's converged images, over {options.num_eval_images} "
                "held-out noises. The teacher's is that of its DDIM on a trailing grid, at the same step count."
            ),
        )
