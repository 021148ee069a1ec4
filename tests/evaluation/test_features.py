import pickle
import shutil
from pathlib import Path

import pytest
import torch

from ddim_ext.evaluation.features import Inception

CPU = torch.device("cpu")


def test_a_cut_download_is_fetched_again(inception_weights, tmp_path, monkeypatch):
    contents = [inception_weights.read_bytes()[:1000], None]

    def download(url, path):
        content = contents.pop(0)
        Path(path).write_bytes(content) if content else shutil.copy(inception_weights, path)

    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    with pytest.raises(OSError, match="cannot download"):
        Inception(None, CPU)
    assert Inception(None, CPU).protocol == Inception(None, CPU).protocol and not contents


def test_a_weights_file_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "weights.pth").write_bytes(pickle.dumps(Payload(), 2))
    with pytest.raises(ValueError, match="not torch-fidelity's Inception file"):
        Inception(tmp_path / "weights.pth", CPU)
    assert not (tmp_path / "ran").exists()
