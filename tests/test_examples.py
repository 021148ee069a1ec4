import runpy
import sys

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_each_example_draws_its_picture(script, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), checkpoint])
    runpy.run_path(str(script), run_name="__main__")
    assert np.array(Image.open(f"{script.stem}.png")).std() > 5
