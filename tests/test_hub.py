"""Pushes and pulls with the real client. Each `machine` is a process with a cache of its own."""

import json
import shutil
import socket

import pytest
import torch
import zoo
from helpers import ROOT, generator, python
from huggingface_hub import ModelCard
from layouts import table, write
from loopback_hub import LoopbackHub
from PIL import Image

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.io import cards
from ddim_ext.models.checkpoints import Checkpoint

SCHEDULERS = """
import diffusers, torch, ddim_ext
from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler, ProbabilityFlowScheduler

def images(pipe):
    pipe.precision = "fp32"
    return pipe(num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type="pt").images

def described(pipe):
    return {type(pipe.scheduler).__name__: getattr(pipe.scheduler, "options", None)}, images(pipe).tolist()
"""


@pytest.fixture(scope="module")
def hub():
    with LoopbackHub() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def machine(hub, tmp_path_factory):
    def run(script, *arguments, **environment):
        home = tmp_path_factory.mktemp("machine")
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_secret"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        result = python("-c", script, *arguments, cwd=home, **settings | environment)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    return run


@pytest.fixture(scope="module")
def pushed(machine, checkpoint, image_folder, tmp_path_factory):
    """Pushes a student, and each scheduler from our pipeline and from a stock one."""
    student = tmp_path_factory.mktemp("student")
    script = """
import json, sys, ddim_ext.cli
checkpoint, data, student = sys.argv[1:]
short = {"steps_per_stage": 2, "train_batch_size": 2, "num_eval_images": 1}
ddim_ext.distill(checkpoint, data, start_steps=8, **short, output_dir=student, push_to_hub=True, hub_model_id="student")
ours, stock = GeneralizedDDIMPipeline.from_pretrained(checkpoint), diffusers.DDPMPipeline.from_pretrained(checkpoint)
config, expected = stock.scheduler.config, {}
for name, scheduler in {
    "ddim": GeneralizedDDIMScheduler.from_config(config, eta=0.3, timestep_spacing="quadratic"),
    "calibrated": ddim_ext.calibrate(ours, 3, max_network_calls=1000),
    "ode": ProbabilityFlowScheduler.from_config(config, solver="heun"),
}.items():
    ours.scheduler = stock.scheduler = scheduler
    ours.push_to_hub(f"ours/{name}")
    stock.push_to_hub(f"stock/{name}")
    expected[f"ours/{name}"] = expected[f"stock/{name}"] = described(ours)
ours.push_to_hub("ours/base")
ddim_ext.cli.main(["calibrate", "ours/base", "--num_inference_steps", "3", "--max_network_calls", "1000"])
ddim_ext.push("calibration", "alone/calibration")
expected["alone/calibration"] = described(GeneralizedDDIMPipeline.from_pretrained("calibration"))
stock.save_pretrained("folder")
ddim_ext.push("folder", "ours/folder")
print(json.dumps(expected | {"ours/folder": described(ours)}))
"""
    return student, machine(SCHEDULERS + script, checkpoint, image_folder, student)


def test_each_scheduler_comes_back_by_id(machine, pushed):
    script = """
import json, sys
diffusers.DiffusionPipeline.from_pretrained("ours/ode")
GeneralizedDDIMPipeline.from_pretrained("ours/ode", local_files_only=True)  # stock's copy is enough
print(json.dumps({name: described(GeneralizedDDIMPipeline.from_pretrained(name)) for name in sys.argv[1:]}))
"""
    for name, (config, images) in machine(SCHEDULERS + script, *pushed[1]).items():
        assert config == pushed[1][name][0]
        torch.testing.assert_close(images, pushed[1][name][1], atol=1e-5, rtol=0)


def test_plain_diffusers_pulls_what_we_push(machine, pushed):
    script = """
import json, sys, torch
sys.modules["ddim_ext"] = None
from diffusers import DiffusionPipeline
options = {"num_inference_steps": 4, "output_type": "np"}
pipes = {name: DiffusionPipeline.from_pretrained(name) for name in sys.argv[1:]}
runs = {name: pipe(**options, generator=torch.Generator().manual_seed(0)) for name, pipe in pipes.items()}
print(json.dumps({name: run.images.transpose(0, 3, 1, 2).tolist() for name, run in runs.items()}))
"""
    found = machine(script, "me/student", *(name for name in pushed[1] if name.startswith("ours/")))
    assert all(torch.tensor(images).isfinite().all() for images in found.values())
    ours = GeneralizedDDIMPipeline.from_pretrained(pushed[0], precision="fp32")(generator=generator(), output_type="pt")
    torch.testing.assert_close(torch.tensor(found["me/student"]), ours.images, atol=1e-3, rtol=0)


def test_a_push_holds_no_optimiser_state_path_or_token(hub, pushed, tmp_path_factory):
    assert sorted(hub.repos["me/student"]) == [
        *("README.md", "model_index.json", "samples.png", "scheduler/scheduler_config.json"),
        *("unet/config.json", "unet/diffusion_pytorch_model.safetensors"),
    ]
    assert b'from_pretrained("me/student")' in hub.repos["me/student"]["README.md"]
    for name, files in hub.repos.items():
        for content in () if name.startswith("stock/") else files.values():
            assert b"hf_secret" not in content and str(tmp_path_factory.getbasetemp()).encode() not in content


ERRORS = """
import json, sys
from ddim_ext.cli import main
def error(command):
    try:
        main(command.split("|"))
    except SystemExit as stop:
        return stop.code
print(json.dumps([error(command) for command in sys.argv[1:]]))
"""


def test_a_hub_that_refuses_gets_one_line(machine, checkpoint):
    commands = [
        "sample|nobody/nothing",
        *(f"sample|status/{code}" for code in (401, 429, 500)),
        f"push|{checkpoint}|me/x",
        "sample|gated/model",
    ]
    errors = machine(ERRORS, *commands, HF_TOKEN="hf_wrong")
    for error, cause in zip(
        errors, ["neither a folder nor a model", "status/401", "429", "500", "401", "is gated"], strict=True
    ):
        assert cause in error and "\n" not in error


def test_no_network_gets_one_line(machine, checkpoint):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        pull, push = machine(ERRORS, "sample|some/model", f"push|{checkpoint}|me/x", HF_ENDPOINT=endpoint)
    assert "the Hub did not provide it" in pull and "cannot reach the Hub" in push


PUSHING = """
import json, os, re, shutil, sys
from pathlib import Path
from ddim_ext import CalibratedScheduler, push

def loaded(name):
    return described(GeneralizedDDIMPipeline.from_pretrained(name, force_download=True))

def refusal(*arguments):
    try:
        push(*arguments)
    except ValueError as error:
        return str(error)

shutil.copytree(sys.argv[1], "local/model")
stock = diffusers.DDPMPipeline.from_pretrained("local/model")
Path("elsewhere").mkdir()
os.chdir("elsewhere")
stock.scheduler = calibration = ddim_ext.calibrate(stock, 3, max_network_calls=1000)
assert calibration.config.base_model is None
os.chdir("..")
expected = described(GeneralizedDDIMPipeline(stock.unet, calibration))[1]
stock.unet.save_pretrained("flat")
shutil.copytree("local/model", "nested")
for name in ("flat", "nested", "alone"):
    calibration.save_pretrained(name)
Path("local/model/README.md").write_text("The model's own card")
push("local/model", "both/joined")
for name, repo in (("flat", "both/flat"), ("nested", "both/nested"), ("alone", "both/joined")):
    push(name, repo)
    assert loaded(repo)[1] == expected and (name == "alone" or loaded(name)[1] == expected)
push("local/model", "both/nested")
assert loaded("both/nested")[1] == loaded("local/model")[1] != expected

ddim_ext.cli.main(["calibrate", "local/model", "--num_inference_steps", "3", "--max_network_calls", "1000"])
push("calibration", "both/scheduler")
card = Path(__import__("huggingface_hub").hf_hub_download("both/scheduler", "README.md")).read_text()
exec(re.search("```python(.*?)```", card, re.DOTALL)[1])
assert scheduler.step_counts == [3]

stock.unet.conv_in.weight.data.neg_()
stock.unet.save_pretrained("flat")
stock.scheduler = diffusers.DDPMScheduler(beta_end=0.005)
stock.save_pretrained("other")
push("other", "both/other")
CalibratedScheduler.from_config(calibration.config, base_model="no/model").save_pretrained("lost")
print(json.dumps([refusal("flat", "both/refused"), refusal("alone", "both/other"), refusal("lost", "both/refused")]))
"""


def test_what_a_folder_holds_is_what_is_pushed_and_loads(machine, hub, checkpoint):
    refusals = machine(SCHEDULERS + "import ddim_ext.cli" + PUSHING, checkpoint)
    assert all(cause in found for found, cause in zip(refusals, ["other weights"] * 2 + ["base_model"], strict=True))
    assert "both/refused" not in hub.repos and "scheduler_config.json" not in hub.repos["both/other"]
    assert hub.repos["both/joined"]["README.md"] == b"The model's own card"
    assert not any(b"local/" in content for content in hub.repos["both/scheduler"].values())


CARDS = """
import json, re, sys, huggingface_hub, ddim_ext
from pathlib import Path
data, latent, grey = sys.argv[1:]
short = {"train_batch_size": 2, "push_to_hub": True}
ddim_ext.train(data, 1, model_size="tiny", class_conditional=True, output_dir="conditional", **short)
ddim_ext.distill("me/conditional", None, "trajectory", 2, None, 1, 1, 1, output_dir="pupil", **short)
ddim_ext.train(grey, 1, latent, output_dir="latent", **short)
from ddim_ext.commands.calibrate import write_calibration
ddim_ext.push(write_calibration("me/conditional", 1, 900, "fitted", guidance_scale=2.0).output_dir, "fitted")
cards = {}
for name in ("conditional", "pupil", "latent", "fitted"):
    cards[name] = Path(huggingface_hub.hf_hub_download(f"me/{name}", "README.md")).read_text()
    for snippet in re.findall("```python(.*?)```", cards[name], re.DOTALL):
        assert f'"me/{name}"' in snippet
        exec(snippet, {})
        Path("image.png").unlink()
print(json.dumps(cards))
"""


def test_every_cards_snippets_run_from_the_hub(machine, tmp_path):
    write(tmp_path / "data", {"<b>|`x`/1.png": 1, "dog/1.png": 2})
    Image.new("L", (32, 32)).save(tmp_path / "grey.png")
    found = machine(CARDS, tmp_path / "data", zoo.FOLDER / "latent", tmp_path / "grey.png")
    assert [card.count("```python") for card in found.values()] == [2, 2, 2, 1]
    for name, text in found.items():
        assert (ModelCard(text).data.pipeline_tag == "unconditional-image-generation") == (name == "latent")
        assert (r"| 0 | 0 | \<b\>\|\`x\` |" in text) == (name != "latent")


READING = """
import json, datasets, huggingface_hub
from layouts import read
datasets.config.USE_PARQUET_EXPORT = False  # which asks another server
def result(name, **options):
    try:
        return read(name, **options)
    except ValueError as error:
        return str(error)
found = [result("data/tables", split="test", dataset_config_name="b"), result("data/tables")]
found += [result("data/zips", split="test"), result("data/zips", split="dev"), result("data/script")]
datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
found += [result("data/tables", split="test", dataset_config_name="b"), result("data/zips", split="test")]
print(json.dumps(found))
"""


def test_a_hub_data_set_gives_one_split_and_downloads_no_other(machine, hub, tmp_path):
    card = "---\nconfigs:\n- {config_name: a, data_dir: a}\n- {config_name: b, data_dir: b}\n---\n"
    names = ["a/train", "b/train", "b/test"]
    for name, files in {
        "tables": {"README.md": card} | {f"{each}.parquet": table([number]) for number, each in enumerate(names)},
        "zips": {"train.zip": {"1.png": 1}, "test.zip": {"2.png": 2, "3.png": 3}},
        "script": {"script.py": "raise SystemExit"},
    }.items():
        root = write(tmp_path / name, files)
        hub.repos[f"data/{name}"] = {each: (root / each).read_bytes() for each in files}
    found = machine(READING, PYTHONPATH=str(ROOT / "tests"), HF_UPDATE_DOWNLOAD_COUNTS="0")
    assert [found[0], found[2]] == found[5:] == [[2], [2, 3]]
    assert "dataset_config_name" in found[1] and "no split 'dev'" in found[3] and "by a script" in found[4]
    assert not {"b/train.parquet", "train.zip"} & {*hub.downloads}


def test_a_card_gives_the_licence_and_keeps_names_as_text(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint, tmp_path / "<img src=x> | {{ 1 }}")
    (base / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: cc-by-nc-4.0\r\n---\r\n")
    options = {"usage": "", "recipe": {"decay": 0.9999}, "figures": [{"loss": 1.0}], "method": ""}
    cards.write_card(tmp_path, title=base.name, base=Checkpoint(base), dataset="a/b", **options)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.license, card.data.datasets, card.data.base_model) == ("cc-by-nc-4.0", ["a/b"], None)
    assert "| decay | 0.9999 |" in card.text
    assert r"| base model | \<img src=x\> \| {{ 1 }} |" in card.text


def test_push_needs_a_token_and_a_pipeline(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="needs a Hub token"):
        ddim_ext.push(checkpoint, "me/model")
    with pytest.raises(OSError, match="not a diffusers checkpoint"):
        ddim_ext.push(tmp_path, "me/model")
