"""Every long job, stopped by Ctrl-C, by `kill -9` and by a disk that takes no more, and then run again."""

import io
import itertools
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
from contextlib import contextmanager, redirect_stdout
from unittest import mock

import pytest
import torch
from diffusers import UNet2DModel
from helpers import flags
from safetensors.torch import load_file

from ddim_ext.cli import main
from ddim_ext.evaluation.features import Dinov2
from ddim_ext.io import shards

SAMPLING = flags(num_inference_steps=3, batch_size=2, precision="fp32")
TRAINING = flags(train_batch_size=2, checkpointing_steps=2, mixed_precision="no", output_dir="out")
DISTILLING = ["distill", "--teacher", "MODEL", *TRAINING, *flags(num_eval_images=1, target_steps=2)]
TRIAL_PASSES = 2  # each start compares the twin with its model
# Each job's arguments, and the most network passes that can be under way in it and not yet saved, pictures included.
JOBS = {
    "sample": (["sample", "MODEL", *SAMPLING, *flags(num_images=24, eta=1, output_dir="out")], 6),
    "invert": (["invert", "MODEL", *SAMPLING, *flags(dataset_name="DATA", output_dir="out")], 3),
    "calibrate": (["calibrate", "MODEL", *flags(precision="fp32", max_network_calls=3000, output_dir="out")], 50),
    "evaluate": (["evaluate", "MODEL", *SAMPLING, "FEATURES", *flags(reference="DATA", num_images=24)], 4),
    "likelihood": (["likelihood", "MODEL", *SAMPLING[2:], *flags(dataset_name="DATA", num_timesteps=4)], 4),
    "sweep": (["sweep", "MODEL", *SAMPLING, *flags(num_images=20, num_converged=1, output_dir="out")], 30),
    "train": (["train", *TRAINING, *flags(model="MODEL", dataset_name="DATA", max_train_steps=12)], 22),
    "halving": ([*DISTILLING, *flags(dataset_name="DATA", start_steps=8, steps_per_stage=24)], 10),
    "trajectory": ([*DISTILLING, *flags(method="trajectory", steps_per_stage=80, num_paths=4)], 4),
}


@contextmanager
def watching_networks(before_each):
    def watched(method):
        return lambda *arguments, **options: before_each() or method(*arguments, **options)

    with (
        mock.patch.object(UNet2DModel, "forward", watched(UNet2DModel.forward)),
        mock.patch.object(Dinov2, "_features", watched(Dinov2._features)),
    ):
        yield


def run_until(fault, passes, arguments, folder, messages):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    counter, sys.stdout, sys.stderr = itertools.count(), io.StringIO(), io.StringIO()

    def strike():
        if next(counter) != passes:
            return
        if fault == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
        else:
            os.kill(os.getpid(), signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)

    try:
        with watching_networks(strike), mock.patch.object(shards, "HF_ASSETS_CACHE", "cache"):
            main(arguments)
    except SystemExit as stop:
        messages.send(stop.code)
    else:
        messages.send("finished")


@pytest.fixture(scope="module")
def processes():
    """Forked from one that has done the imports, which take longer than any job here."""
    context = multiprocessing.get_context("forkserver")
    jobs = [f"ddim_ext.commands.{name}" for name in ("calibrate", "evaluate", "sweep", "distill", "train")]
    context.set_forkserver_preload([*jobs, "transformers.models.dinov2.modeling_dinov2"])
    return context


@pytest.fixture(scope="module", params=JOBS)
def job(request, checkpoint, image_folder, dinov2, tmp_path_factory):
    arguments, unsaved = JOBS[request.param]
    names = {"MODEL": [checkpoint], "DATA": [image_folder], "FEATURES": flags(**dinov2)}
    arguments = [*(each for argument in arguments for each in names.get(argument, [argument])), "--device", "cpu"]
    if request.param == "evaluate":
        run(arguments, tmp_path_factory.mktemp("reference"))  # which is cached from here on
    return arguments, unsaved, *run(arguments, tmp_path_factory.mktemp("unbroken"))


def run(arguments, folder):
    """The network passes that the job makes, and everything that it gives but its timings."""
    passes, printed = [], io.StringIO()
    with pytest.MonkeyPatch.context() as patch, watching_networks(lambda: passes.append(1)), redirect_stdout(printed):
        patch.chdir(folder)
        patch.setattr(shards, "HF_ASSETS_CACHE", "cache")
        main([*arguments, "--json"])
    varying = dict.fromkeys(("seconds_per_image", "seconds_per_image_standard_error", "num_new"))
    result = json.loads(printed.getvalue(), object_hook=lambda row: row | varying)
    timed = ("results.csv", "results.md", "results.tex", "cells")
    files = [path for path in folder.rglob("*") if path.is_file() and not {path.name, path.parent.name} & {*timed}]
    return len(passes), result, {path.relative_to(folder): content_of(path) for path in files}


def content_of(path):
    if path.suffix == ".safetensors":
        return {name: each.tolist() for name, each in load_file(path).items()}
    return torch.load(path)["losses"] if path.suffix == ".pt" else path.read_bytes()


@pytest.mark.parametrize(("fault", "share"), [("Ctrl-C", 0.45), ("kill -9", 0.8), ("full disk", 0.4)])
def test_a_stopped_job_keeps_its_work_and_ends_as_an_unbroken_one(job, fault, share, processes, tmp_path):
    arguments, unsaved, passes, *unbroken = job
    (received, sent), stop = processes.Pipe(), int(share * passes)
    if arguments[0] == "invert":
        stop //= 2  # the second half only draws the sheet
    process = processes.Process(target=run_until, args=(fault, stop, arguments, tmp_path, sent))
    process.start()
    process.join(120)
    if fault == "kill -9":
        assert process.exitcode == -signal.SIGKILL
    elif fault == "Ctrl-C":
        assert received.poll() and received.recv() == 130
    elif "--output_dir" not in arguments:
        assert received.poll() and received.recv() == "finished"  # these need no disk
        return
    else:
        assert received.poll() and re.fullmatch("ddim-ext: error: cannot write out/.*File too large.*", received.recv())

    repeated, *resumed = run(arguments, tmp_path)
    assert resumed == unbroken
    assert stop + repeated - TRIAL_PASSES <= passes + unsaved < passes + stop


def test_of_two_jobs_aimed_at_one_folder_the_second_is_refused(job, tmp_path):
    arguments, _, _, *unbroken = job
    if "--output_dir" not in arguments:
        pytest.skip("this job has no folder")
    refusals = []

    def start_another():
        if not refusals and (tmp_path / "out" / "settings.json").exists():
            refusals.append(None)
            with pytest.raises(SystemExit, match="another job is writing"):
                main(arguments)

    with watching_networks(start_another):
        assert list(run(arguments, tmp_path)[1:]) == unbroken and refusals
