import pytest
import torch
from helpers import fail_after
from PIL import Image
from safetensors.torch import load_file

import ddim_ext
from ddim_ext.data.sources import open_images


def test_invert_saves_the_pipelines_latents_and_resumes(checkpoint, image_folder, tmp_path, monkeypatch):
    options = {"num_inference_steps": 3, "precision": "fp32", "batch_size": 4, "output_dir": tmp_path}
    fail_after(monkeypatch, 7)
    with pytest.raises(KeyboardInterrupt):
        ddim_ext.invert(checkpoint, image_folder, **options)
    made = fail_after(monkeypatch, None)
    result = ddim_ext.invert(checkpoint, image_folder, **options)
    assert sum(made) == 3 * (4 + 12)  # the last batch, then the reconstructions
    pipe = ddim_ext.GeneralizedDDIMPipeline.from_pretrained(checkpoint, precision="fp32")
    expected = pipe.invert(open_images(image_folder).batch(range(12), (3, 8, 8)), 3)
    torch.testing.assert_close(load_file(result.latents_file)["latents"], expected, atol=1e-4, rtol=0)
    assert Image.open(tmp_path / "reconstructions.png").width > 12 * 8
