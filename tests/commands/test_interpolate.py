import numpy as np
import pytest
from PIL import Image

import ddim_ext


def test_interpolation_from_a_seed_starts_on_that_seeds_sample(checkpoint, image_folder, tmp_path):
    options = {"num_inference_steps": 3, "precision": "fp32"}
    ddim_ext.sample(checkpoint, 1, tmp_path / "sample", seed=5, **options)
    result = ddim_ext.interpolate(checkpoint, "5", f"{image_folder}/class0/00.png", 4, tmp_path / "path", **options)
    first = np.array(Image.open(result.strip))[:96:12, :96:12].astype(int)
    assert abs(first - np.array(Image.open(tmp_path / "sample" / "000000.png"))).max() <= 1
    assert Image.open(result.animation).n_frames == 4 + 2  # there and back
    with pytest.raises(ValueError, match="neither an image file nor a seed"):
        ddim_ext.interpolate(checkpoint, "5", "missing.png")
