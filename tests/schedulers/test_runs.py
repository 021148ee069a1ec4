"""Each thread has its own run on a shared scheduler."""

import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from helpers import generator, tiny_unet
from mixtures import Mixture

from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler, ProbabilityFlowScheduler, calibrate

COUNTS = (3, 4, 6)


def calibrated():
    return calibrate(diffusers.DDPMPipeline(Mixture(), diffusers.DDPMScheduler()), COUNTS, max_network_calls=1600)


@pytest.mark.parametrize(
    ("pipeline", "scheduler"),
    [
        *(
            (pipeline, scheduler)
            for pipeline in (diffusers.DDPMPipeline, GeneralizedDDIMPipeline)
            for scheduler in (ProbabilityFlowScheduler, lambda: GeneralizedDDIMScheduler(eta=0.5), calibrated)
        ),
        (GeneralizedDDIMPipeline, diffusers.UniPCMultistepScheduler),
    ],
)
def test_three_threads_get_the_images_of_lone_runs(pipeline, scheduler):
    model, turn = Mixture(), threading.Barrier(len(COUNTS), timeout=60)
    pipe = pipeline(model, scheduler())

    def run(steps):
        options = {"num_inference_steps": steps, "generator": generator(steps), "output_type": "np"}
        return torch.as_tensor(pipe(batch_size=2, **options).images)

    def in_step(*_):
        turn.wait()  # so that the runs interleave at every call

    expected = [run(steps) for steps in COUNTS]
    model.register_forward_hook(in_step)
    with ThreadPoolExecutor(len(COUNTS)) as threads:
        found = threads.map(lambda steps: [run(steps) for _ in range(12 // steps)], COUNTS)
    assert all(each.equal(lone) for runs, lone in zip(found, expected, strict=True) for each in runs)


def test_threads_share_one_tuned_network():
    pipe = GeneralizedDDIMPipeline(tiny_unet(), ProbabilityFlowScheduler())

    def run(steps):
        return pipe(2, steps, generator(steps), output_type="pt").images

    with ThreadPoolExecutor(len(COUNTS)) as threads:
        found = list(threads.map(run, COUNTS * 4))
    torch.testing.assert_close(found, [run(steps) for steps in COUNTS] * 4, atol=0, rtol=0)


def test_a_step_out_of_turn_is_an_error_and_not_a_restart():
    scheduler, sample = ProbabilityFlowScheduler(), torch.zeros(1, 2)
    scheduler.set_timesteps(5)
    scheduler.step(sample, scheduler.timesteps[0], sample)
    with pytest.raises(ValueError, match="where this run stands"):
        scheduler.step(sample, scheduler.timesteps[3], sample)
