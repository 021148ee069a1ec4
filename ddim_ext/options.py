"""Each job's options, declared once for Python and the command line. Importing this loads no torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Literal, get_args, get_origin

from tyro.conf import Positional

from ddim_ext import checks

MAX_IMAGES = 1_000_000
MAX_CALIBRATED_STEPS = 50
DEFAULT_CALIBRATION_CALLS = 5000
MOST_STEPS_FITTED_IN_INT8 = 5  # with more, a calibration's error is no larger than the rounding

# The range of each numeric option, wherever it appears. Whole bounds ask for a whole number.
_RANGES: dict[str, tuple[float, float]] = {
    "batch_size": (1, 65_536),
    "checkpointing_steps": (1, 2**31),
    "dataloader_num_workers": (0, 256),
    "ema_max_decay": (0.0, 1.0),
    "gradient_accumulation_steps": (1, 65_536),
    "learning_rate": (0.0, 1.0),
    "max_grad_norm": (1e-12, 1e12),
    "max_network_calls": (1, 10**8),
    "max_train_steps": (1, 10**9),
    "num_eval_images": (1, 1024),
    "num_paths": (1, MAX_IMAGES),
    "resolution": (4, 2048),
    "start_steps": (2, 100_000),
    "steps_per_stage": (1, 10**9),
    "target_steps": (1, 100_000),
    "train_batch_size": (1, 65_536),
    "eta": (0.0, 1.0),
    "guidance_scale": (0.0, 1000.0),
    "height": (1, checks.MAX_SIDE),
    "width": (1, checks.MAX_SIDE),
    "strength": (0.0, 1.0),
    "label_dropout": (0.0, 0.9),
    "baseline_steps": (1, 100_000),
    "num_converged": (1, 1024),
    "num_frames": (2, 1000),
    "num_images": (1, MAX_IMAGES),
    "num_inference_steps": (1, 100_000),
    "num_timesteps": (2, 100_000),
    "seed": (0, 2**63),
    "subset_size": (2, 20_000),
}


@dataclass(kw_only=True)
class Options:
    def check(self) -> None:
        """Refuse a value that is out of range, before anything is loaded."""
        for field in fields(self):
            given = getattr(self, field.name)
            if get_origin(field.type) is tuple and (isinstance(given, str) or not isinstance(given, Iterable)):
                setattr(self, field.name, given := (given,))
            if get_origin(field.type) is Literal:
                checks.one_of(field.name, given, get_args(field.type))
            elif field.name in _RANGES and given is not None:
                low, high = _RANGES[field.name]
                for value in given if get_origin(field.type) is tuple else [given]:
                    if isinstance(low, int):
                        checks.whole_number(field.name, value, low, int(high))
                    else:
                        checks.number(field.name, value, low, high)


@dataclass(kw_only=True)
class RuntimeOptions(Options):
    seed: int = 0
    """With an image's index, this alone decides its noise."""
    batch_size: int | None = None
    """Images in each network call. By default it fits the device and the image size."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    """auto is the fastest that stays close to fp32, which is exact. A folder is finished in the one that began it."""
    device: str | None = None
    """By default CUDA, then MPS, then the CPU."""

    @property
    def bears_int8(self) -> bool:
        """Whether `auto` may choose 8 bits, whose rounding would show in a job that measures small errors."""
        return True


@dataclass(kw_only=True)
class GuidanceOptions(RuntimeOptions):
    guidance_scale: float | None = None
    """Classifier-free guidance, at two passes a call. By default a calibration's own, or the pipeline's, or none."""
    null_class: int | str | None = None
    """The class that stands for none, in a model that does not record one."""


@dataclass(kw_only=True)
class PromptOptions(GuidanceOptions):
    prompt: str | None = None
    """For a text-to-image pipeline."""
    prompts_file: Path | None = None
    """Prompts that take turns: one on each line, or a .safetensors file of the pipeline's embeddings."""
    negative_prompt: str | None = None
    height: int | None = None
    """By default the model's own."""
    width: int | None = None


@dataclass(kw_only=True)
class SamplerOptions(GuidanceOptions):
    num_inference_steps: int | None = None
    """By default the scheduler's own count if it has one, or else 20."""
    scheduler: str | None = None
    """ode, heun, euler, ddim, ddpm, sigma_hat or a diffusers class, with options if you wish, as in
    ddim:timestep_spacing=quadratic; or a calibration's folder or Hub id.
    By default the one saved with MODEL if it is ours, or else ode."""
    eta: float | None = None
    """Sample with generalized DDIM: 0 is deterministic, 1 is DDPM."""
    class_label: int | str | None = None
    """For a class-conditional model: a class's name or number. By default the classes take turns."""


@dataclass(kw_only=True)
class DataOptions(Options):
    image_column: str | None = None
    """The data set's column of images, where it has several."""
    split: str | None = None
    """The data set's split, or all. By default its only one, or else train."""
    dataset_config_name: str | None = None
    """The data set's config, where it has several."""


@dataclass(kw_only=True)
class LabelledDataOptions(DataOptions):
    label_column: str = "label"
    """The data set's column of classes, for a class-conditional model. Without one, images take their folder's name."""


@dataclass(kw_only=True)
class FeatureOptions(RuntimeOptions, DataOptions):
    features: Literal["inception", "dinov2"] = "inception"
    """The network whose features are compared."""
    inception_weights: Path | None = None
    """torch-fidelity's Inception file, for a machine that cannot download it."""
    feature_model: str = "facebook/dinov2-large"
    """The DINOv2 model: a Hub id or a folder."""
    subset_size: int = 5000
    """The most images of each set that KID, precision and recall use."""


@dataclass
class SampleOptions(SamplerOptions, PromptOptions):
    """Write images as numbered PNGs. Run it again to complete a stopped job."""

    model: Positional[str]
    """A Hub id or a folder."""
    num_images: int = 64
    output_dir: Path = Path("samples")


@dataclass
class CalibrateOptions(PromptOptions):
    """Fit a few-step sampler to a checkpoint, with no data and no change to its weights."""

    model: Positional[str]
    """A Hub id or a folder."""
    num_inference_steps: tuple[int, ...] = (5,)
    """One or more step counts, fitted from the same paths."""
    max_network_calls: int = DEFAULT_CALIBRATION_CALLS
    """The budget, in single-image calls."""
    output_dir: Path = Path("calibration")

    @property
    def bears_int8(self) -> bool:
        return max(self.num_inference_steps, default=0) <= MOST_STEPS_FITTED_IN_INT8


@dataclass
class InvertOptions(SamplerOptions, LabelledDataOptions):
    """Find the noises that make these images, and show the reconstructions."""

    model: Positional[str]
    """A Hub id or a folder."""
    dataset_name: str
    """A folder, an archive or a file of images, or a Hub data set."""
    num_images: int | None = None
    """Invert only the first so many."""
    output_dir: Path = Path("inversion")

    @property
    def bears_int8(self) -> bool:
        return False


@dataclass
class EditOptions(SamplerOptions, PromptOptions, LabelledDataOptions):
    """Change pictures: noise and redraw them, repaint a masked part, or move them to another class or prompt."""

    model: Positional[str]
    """A Hub id or a folder."""
    images: Positional[str]
    """A picture, a folder or any other data."""
    strength: float | None = None
    """How far the pictures are noised, from 0 to 1. By default 0.5, or 1 with a mask or a source."""
    mask: Path | None = None
    """White where they are to be repainted: one picture, or a folder with one of each picture's name."""
    source_class: int | str | None = None
    """Invert the pictures under this class, in place of noising them."""
    source_prompt: str | None = None
    """The same for a text-to-image pipeline."""
    num_images: int | None = None
    """Edit only the first so many."""
    output_dir: Path = Path("edits")


@dataclass
class ExportOptions(Options):
    """Write a whole sampler as one file, which runs without ddim-ext or diffusers."""

    model: Positional[str]
    """A Hub id or a folder."""
    file: Positional[Path]
    """Ends in .pt2 for torch.export, or in .onnx."""
    num_inference_steps: int | None = None
    """By default the scheduler's own count if it has one, or else 20."""
    scheduler: str | None = None
    """As `ddim-ext sample` takes it. It must be deterministic."""
    guidance_scale: float | None = None
    null_class: int | str | None = None
    """The class that stands for none, in a model that does not record one."""


@dataclass
class InterpolateOptions(SamplerOptions):
    """Move on the sphere between two images or seeds, and write a strip and a GIF."""

    model: Positional[str]
    """A Hub id or a folder."""
    start: Positional[str]
    """An image file or a seed."""
    end: Positional[str]
    """An image file or a seed."""
    num_frames: int = 16
    output_dir: Path = Path("interpolation")


@dataclass
class EvaluateOptions(SamplerOptions, PromptOptions, FeatureOptions):
    """Measure FID, KID, precision and recall against reference images."""

    samples: Positional[str]
    """Images (a folder, an archive or a Hub data set), or a model to sample from."""
    reference: str
    """Images, or an .npz file with mu and sigma, which gives FID alone."""
    num_images: int | None = None
    """By default all the images, or 10,000 from a model. Fewer are a random subset."""


@dataclass
class LikelihoodOptions(RuntimeOptions, LabelledDataOptions):
    """Measure DDPM's variational bound in bits per dimension."""

    model: Positional[str]
    """A Hub id or a folder."""
    dataset_name: str
    """A folder, an archive or a file of images, or a Hub data set."""
    num_images: int | None = None
    """Use a random subset of the images."""
    num_timesteps: int | None = 32
    """Network calls for each image, for an unbiased estimate. None, or the model's T, sums every timestep."""

    @property
    def bears_int8(self) -> bool:
        return False


@dataclass
class SweepOptions(PromptOptions, FeatureOptions):
    """Compare samplers at several step counts, on the same noises. Run it again to resume or to add more."""

    model: Positional[str]
    """A Hub id or a folder."""
    schedulers: tuple[str, ...] = ("ode", "ddim", "ddim:eta=0.2", "ddim:eta=0.5", "ddpm", "sigma_hat")
    """Each as `ddim-ext sample --scheduler` takes it. stock stands for the strong stock configurations."""
    num_inference_steps: tuple[int, ...] = (5, 10, 20)
    num_images: int = 32
    """Images for each cell."""
    num_converged: int = 32
    """How many of them are compared with their converged image, which costs 100 float32 calls each."""
    reference: str | None = None
    """Images to measure FID and KID against."""
    baseline: str | None = None
    """The one of the schedulers that each row is compared with. By default the first."""
    baseline_steps: int | None = None
    """By default each row's own step count, or the nearest that the baseline has."""
    output_dir: Path = Path("sweep")

    @property
    def bears_int8(self) -> bool:
        return False


@dataclass(kw_only=True)
class LoopOptions(LabelledDataOptions):
    output_dir: Path
    """Ends as a diffusers pipeline with its card. The same command resumes a run that stopped here."""
    train_batch_size: int | None = None
    """For each process and accumulation step. By default it fits the device and the network."""
    gradient_accumulation_steps: int = 1
    learning_rate: float | None = None
    """The peak, which falls linearly to zero. By default it follows the sizes of the network and the batch."""
    max_grad_norm: float = 1.0
    ema_max_decay: float = 0.9999
    """0 keeps no moving average."""
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = "auto"
    """auto is half precision where that is faster."""
    random_flip: bool = False
    """Mirror half of the images."""
    checkpointing_steps: int = 500
    """Updates between checkpoints and sample sheets."""
    dataloader_num_workers: int | None = None
    """By default 4 beside a GPU, and none on a CPU."""
    report_to: str | None = None
    """An accelerate tracker, such as tensorboard or wandb."""
    seed: int = 0
    device: str | None = None
    """By default CUDA, then MPS, then the CPU."""
    push_to_hub: bool = False
    hub_model_id: str | None = None
    """By default the name of output_dir."""
    hub_private_repo: bool = False


@dataclass
class TrainOptions(LoopOptions):
    """Train a UNet2DModel as a DDPM, from scratch or from a checkpoint."""

    dataset_name: str
    """A folder, an archive or a file of images, or a Hub data set."""
    max_train_steps: int = 10_000
    """Raise it to go on from a finished run."""
    model: str | None = None
    """A checkpoint to start from, whose architecture and noise schedule are kept."""
    model_size: Literal["tiny", "small", "base"] = "small"
    """From scratch: about 0.3, 1 or 35 million parameters."""
    prediction_type: Literal[None, "epsilon", "sample", "v_prediction"] = None
    """By default the checkpoint's, or v_prediction from scratch."""
    resolution: int | None = None
    """From scratch. By default the images' own size, up to 256."""
    class_conditional: bool = False
    """From scratch: condition on the data's labels."""
    label_dropout: float | None = None
    """The share of labels that become the null class, which guidance needs. By default 0.1; 0 trains none."""


@dataclass
class DistillOptions(LoopOptions):
    """Turn a checkpoint into a student that samples in a few steps."""

    teacher: str
    """A Hub id or a folder."""
    dataset_name: str | None = None
    """Images like the teacher's, for the progressive method."""
    method: Literal["progressive", "trajectory"] = "progressive"
    """progressive halves the steps stage by stage; trajectory fits the teacher's converged paths in one."""
    target_steps: int = 4
    start_steps: int | None = None
    """The teacher's steps in the first halving: target_steps times a power of two. By default about 64."""
    steps_per_stage: int = 2000
    """Updates in each stage."""
    num_paths: int | None = None
    """Teacher paths for the trajectory method. By default each is used four times."""
    num_eval_images: int = 16
    """Held-out noises for each stage's report."""


@dataclass
class PushOptions(Options):
    """Upload a pipeline and its card to the Hub, without optimiser state or local paths."""

    folder: Positional[Path]
    repo_id: Positional[str]
    private: bool = False


@dataclass
class DoctorOptions(Options):
    """Check each fast path against plain float32 on this machine, with random weights and no network."""

    device: str | None = None
    """By default CUDA, then MPS, then the CPU."""


def job[**P, Declared: Options, Result](
    declared: Callable[P, Declared],
) -> Callable[[Callable[[Declared], Result]], Callable[P, Result]]:
    """Turn a function of an options object into one that takes those options as arguments."""

    def decorate(run: Callable[[Declared], Result]) -> Callable[P, Result]:
        @wraps(declared, assigned=(), updated=())
        @wraps(run)
        def call(*args: P.args, **keywords: P.kwargs) -> Result:
            options = declared(*args, **keywords)
            options.check()
            import torch

            # Building a network draws from the global generator, which is the caller's.
            with torch.random.fork_rng(devices=[]):
                return run(options)

        return call

    return decorate
