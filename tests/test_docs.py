"""The manual's snippets run as written, with a tiny model and local data in place of the Hub's."""

import re
import shlex

import pytest
from helpers import ROOT, flags

from ddim_ext.cli import main

# A page may use the samples that the first one makes.
PAGES = ["samplers", "calibration", "editing", "pipelines", "export", "evaluation", "training"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("manual")


def snippets(page, language, checkpoint, image_folder):
    text = (ROOT / page).read_text(encoding="utf-8").replace("google/ddpm-cifar10-32", checkpoint)
    text = text.replace("benchmarks/zoo/", f"{ROOT}/benchmarks/zoo/")
    text = re.sub(r"uoft-cs/cifar10|zalando-datasets/fashion_mnist", image_folder, text)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("samplers", "calibration", "guidance", "editing", "families"))],
)
def test_python_snippets(page, checkpoint, image_folder, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    names = {}
    for snippet in snippets(page, "python", checkpoint, image_folder):
        exec(snippet, names)
    assert type(names.get("scheduler") or names["pipe"].scheduler).__module__ == "ddim_ext"


def test_commands(checkpoint, image_folder, dinov2, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    shortened = {
        "calibrate": flags(max_network_calls=2500),
        "evaluate": flags(num_images=8, **dinov2),
        "train": flags(max_train_steps=2, train_batch_size=2),
        "distill": flags(steps_per_stage=1, train_batch_size=2, num_eval_images=1),
    }
    for page in PAGES:
        for line in "".join(snippets(f"docs/{page}.md", "sh", checkpoint, image_folder)).splitlines():
            _, *arguments = shlex.split(line.replace("accelerate launch distill.py", "ddim-ext distill"))
            main([*arguments, *shortened.get(arguments[0], [])])
            if "--output_dir" in arguments:
                assert any((workspace / arguments[arguments.index("--output_dir") + 1]).glob("*.png"))
