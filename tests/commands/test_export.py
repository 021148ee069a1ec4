import numpy as np
import pytest
import torch
import zoo
from helpers import ROOT, generator, python

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.commands import export
from ddim_ext.commands.calibrate import write_calibration

WITHOUT_US = """
import sys
sys.modules["ddim_ext"] = sys.modules["diffusers"] = None
import numpy as np, onnxruntime, torch
for name in sys.argv[1:]:
    inputs = dict(np.load(name + ".npz"))
    if name.endswith(".onnx"):
        images = onnxruntime.InferenceSession(name).run(None, inputs)[0]
    else:
        images = torch.export.load(name).module()(*map(torch.from_numpy, inputs.values())).detach().numpy()
    np.save(name + ".npy", images)
"""


def test_an_exported_sampler_gives_our_images_where_we_are_not_installed(tmp_path):
    guided = {"guidance_scale": 3.0, "null_class": 10}
    calibration = write_calibration(
        str(zoo.FOLDER / "v-conditional"), 2, 1500, tmp_path / "calibration", **guided
    ).output_dir
    expected = {}
    for name, model, steps in (
        ("a.pt2", calibration, 2),
        ("a.onnx", calibration, 2),
        ("b.onnx", zoo.FOLDER / "latent", 1),
    ):
        pipe, options = (
            GeneralizedDDIMPipeline.from_pretrained(model, precision="fp32"),
            guided if name[0] == "a" else {},
        )
        pipe.null_class, path = options.get("null_class"), tmp_path / name
        ddim_ext.export(str(model), path, steps, null_class=pipe.null_class)
        inputs = {"noise": torch.randn(5, *pipe.sample_shape, generator=generator())}
        inputs |= {"class_labels": torch.tensor([9, 0, 3, 3, 7])} if options else {}
        np.savez(f"{path}.npz", **inputs)
        expected[path] = pipe(None, steps, None, *inputs.values(), output_type="pt").images
        assert not any(each.encode() in path.read_bytes() for each in (str(ROOT), str(tmp_path), "site-packages"))
    assert (run := python("-c", WITHOUT_US, *expected)).returncode == 0, run.stderr
    for path, images in expected.items():
        np.testing.assert_allclose(np.load(f"{path}.npy"), images, atol=1e-3)


def test_a_file_that_differs_or_cannot_be_made_is_not_written(checkpoint, tmp_path, monkeypatch):
    for name, options, cause in [("a.pt", {}, "suffix"), ("a.pt2", {"scheduler": "ddpm"}, "deterministic")]:
        with pytest.raises(ValueError, match=cause):
            ddim_ext.export(checkpoint, tmp_path / name, **options)
    monkeypatch.setitem(export._WRITERS, ".pt2", lambda _, path: path.write_text("a program") and torch.sigmoid)
    with pytest.raises(ValueError, match="off the pipeline"):
        ddim_ext.export(checkpoint, tmp_path / "a.pt2", 1)
    assert not any(tmp_path.iterdir())
