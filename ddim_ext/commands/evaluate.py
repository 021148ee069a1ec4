"""`ddim-ext evaluate`: FID, KID, precision and recall."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ddim_ext.data.sources import open_each
from ddim_ext.evaluation.scoring import Batches, Scorer, Scores, holds_statistics, require_enough
from ddim_ext.io import pixels
from ddim_ext.io.runs import as_recorded
from ddim_ext.models.checkpoints import Checkpoint
from ddim_ext.options import EvaluateOptions, job
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_sampler

_DEFAULT_SAMPLES = 10_000


@job(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Scores:
    """Score images, or a model's samples without keeping them, against reference images."""
    processes = Processes(options.device)
    if not _is_model(options.samples):
        reference = [] if holds_statistics(options.reference) else [options.reference]
        images, *real = open_each([options.samples, *reference], options)
        count = min(len(images), options.num_images or len(images))
        require_enough(options.samples, count)
        digest = images.survey().digest  # refuses a bad file before the long part
        images.announce()
        scorer = Scorer(real[0] if real else options.reference, options, processes)
        return scorer.score(scorer.source_of(images, count), count, digest)

    count = options.num_images or _DEFAULT_SAMPLES
    require_enough("The sample", count)
    sampler = open_sampler(options.samples, options, processes.device)
    scorer = Scorer(options.reference, options, processes)
    settings = as_recorded(sampler.model_settings() | sampler.sampler_settings())

    def sample(indices: Sequence[int]) -> Batches:
        return ((batch, pixels.quantize(images)) for batch, images in sampler.images(indices))

    scores = scorer.score(sample, count, settings)
    return replace(
        scores, protocol=scores.protocol | {"sampler": settings | {"passes_per_call": sampler.passes_per_call}}
    )


def _is_model(source: str) -> bool:
    if Path(source).expanduser().is_file():
        return False
    try:
        Checkpoint(source).scheduler_config()
    except OSError:
        return False
    return True
