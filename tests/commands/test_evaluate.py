import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch_fidelity
from helpers import flags, launch_two, random_images

import ddim_ext
from ddim_ext.cli import main
from ddim_ext.core import metrics
from ddim_ext.data.sources import open_images
from ddim_ext.evaluation.features import Dinov2, Extractor


def folder_of(path, images):
    path.mkdir()
    for index, image in enumerate(images):
        image.save(path / f"{index}.png")
    return str(path)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("samples") / "images", random_images(9, size=12, seed=1))


def test_inception_fid_equals_torch_fidelitys(tmp_path, inception_weights):
    a, b = (folder_of(tmp_path / str(size), random_images(3, size)) for size in (8, 20))
    options = {"feature_extractor_weights_path": str(inception_weights), "cuda": False, "save_cpu_ram": True}
    theirs = torch_fidelity.calculate_metrics(input1=a, input2=b, fid=True, verbose=False, **options)
    ours = ddim_ext.evaluate(a, b, inception_weights=inception_weights)
    assert ours.fid == pytest.approx(theirs["frechet_inception_distance"], rel=1e-3)


def test_a_set_against_itself_is_zero_and_one_image_is_refused(image_folder, dinov2, tmp_path):
    scores = ddim_ext.evaluate(image_folder, image_folder, **dinov2)
    assert (scores.fid, scores.precision, scores.recall) == (0, 1, 1)
    single = folder_of(tmp_path / "one", random_images(1))
    for pair in [(single, image_folder), (image_folder, single)]:
        with pytest.raises(ValueError, match="at least 2"):
            ddim_ext.evaluate(*pair, **dinov2)


def test_the_cache_follows_content_and_protocol(samples, dinov2, tmp_path, monkeypatch):
    seen, extract = [], Extractor.__call__
    monkeypatch.setattr(Extractor, "__call__", lambda self, images: seen.append(len(images)) or extract(self, images))

    def run(reference, **options):
        seen.clear()
        return ddim_ext.evaluate(samples, str(reference), **dinov2, **options).fid, sum(seen)

    reference = folder_of(tmp_path / "reference", random_images(5, seed=7))
    first, images_read = run(reference)
    assert images_read == 9 + 5
    assert run(shutil.copytree(reference, tmp_path / "moved")) == (first, 9)
    assert run(reference, subset_size=4) == (first, 9 + 5)
    random_images(1, seed=8)[0].save(f"{reference}/0.png")
    changed, images_read = run(reference)
    assert changed != first and images_read == 9 + 5


def test_shared_statistics_give_fid_alone(samples, image_folder, dinov2, tmp_path):
    features = Dinov2(dinov2["feature_model"], torch.device("cpu"))(
        open_images(image_folder).batch(range(12), (3, 8, 8))
    )
    np.savez(tmp_path / "stats.npz", mu=features.double().mean(0), sigma=features.double().T.cov())
    scores = ddim_ext.evaluate(samples, str(tmp_path / "stats.npz"), **dinov2)
    assert scores.fid == pytest.approx(ddim_ext.evaluate(samples, image_folder, **dinov2).fid, rel=1e-4)
    assert scores.kid is scores.precision is scores.num_reference is None
    for arrays in ({"mu": np.zeros(3), "sigma": np.eye(3)}, {"mean": np.zeros(16)}):
        np.savez(tmp_path / "stats.npz", **arrays)
        with pytest.raises(ValueError, match=r"stats\.npz"):
            ddim_ext.evaluate(samples, str(tmp_path / "stats.npz"), **dinov2)


def test_a_model_scores_as_its_saved_samples_do_in_one_process_or_two(
    checkpoint, image_folder, dinov2, tmp_path, capsys
):
    options = {"num_images": 7, "num_inference_steps": 2, "precision": "fp32", "batch_size": 1}
    ddim_ext.sample(checkpoint, **options, output_dir=tmp_path)
    scoring = ["--json", *flags(reference=image_folder, subset_size=6, **dinov2)]
    run = launch_two("-m", "ddim_ext", "evaluate", checkpoint, *flags(**options), *scoring)
    assert run.returncode == 0, run.stderr
    main(["evaluate", str(tmp_path), *scoring])
    saved, shared = json.loads(capsys.readouterr().out), json.loads(run.stdout)
    assert (saved["num_samples"], saved["num_reference"], saved["protocol"]["features"]) == (7, 12, "dinov2")
    for key in ("fid", "kid", "precision", "recall", "num_samples", "num_reference"):
        assert shared[key] == pytest.approx(saved[key], rel=1e-4)


def test_features_outlast_a_stop_in_the_last_sums(samples, image_folder, dinov2, monkeypatch):
    expected = ddim_ext.evaluate(samples, image_folder, **dinov2)
    with monkeypatch.context() as stopped, pytest.raises(KeyboardInterrupt):
        stopped.setattr(metrics, "coverage", mock.Mock(side_effect=KeyboardInterrupt))
        ddim_ext.evaluate(samples, image_folder, **dinov2)
    monkeypatch.setattr("ddim_ext.evaluation.features.Dinov2._features", None)
    assert ddim_ext.evaluate(samples, image_folder, **dinov2) == expected
