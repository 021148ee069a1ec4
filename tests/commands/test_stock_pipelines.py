"""Other stock pipelines in the commands. SD3 and DiT are the zoo's; those with text encoders are tiny and random."""

import json
import re
import shutil

import diffusers
import pipelines
import pytest
import torch
import transformers
import zoo
from helpers import error_of, garment_classes, read_pngs
from tokenizers import Tokenizer, models, pre_tokenizers

import ddim_ext
from ddim_ext.commands.calibrate import write_calibration
from ddim_ext.core.noise import generators_for

SD3, DIT = (str(zoo.FOLDER / name) for name in ("flow-transformer", "dit"))
GUIDED = {"prompts_file": f"{SD3}/prompts.safetensors", "guidance_scale": 3.0}
QUICK = {"num_inference_steps": 3, "precision": "fp32"}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["?", "cat", "dog", "été"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=4)


@pytest.fixture(scope="module", params=["StableDiffusionPipeline", "FluxPipeline"])
def text_to_image(request, tmp_path_factory):
    is_flux = "Flux" in request.param
    scheduler = (
        diffusers.FlowMatchEulerDiscreteScheduler(**pipelines.FLUX)
        if is_flux
        else diffusers.DDIMScheduler(clip_sample=False, beta_end=0.005)
    )
    pipe = pipelines.built(request.param, scheduler)[1]
    clip = transformers.CLIPTextConfig(
        vocab_size=4,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=0,
        eos_token_id=2,
    )
    pipe.register_modules(text_encoder=transformers.CLIPTextModel(clip), tokenizer=tokenizer())
    if is_flux:
        t5 = transformers.T5Config(vocab_size=4, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
        pipe.register_modules(text_encoder_2=transformers.T5EncoderModel(t5), tokenizer_2=tokenizer())
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return str(folder)


def test_prompts_take_turns_and_give_the_pipelines_own_pictures(text_to_image, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffcat\r\n\r\ndog été\r\n".encode())
    options = {"prompts_file": tmp_path / "prompts.txt", "height": 8, "width": 16, "negative_prompt": "dog", **QUICK}
    ddim_ext.sample(text_to_image, 3, tmp_path / "out", **options)
    pipe = diffusers.DiffusionPipeline.from_pretrained(text_to_image)
    pipe.scheduler = ddim_ext.ProbabilityFlowScheduler.from_config(pipe.scheduler.config)
    keywords = {"negative_prompt": ["dog"] * 3, "height": 8, "width": 16, "num_inference_steps": 3, "output_type": "np"}
    expected = pipe(["cat", "dog été", "cat"], generator=generators_for(0, range(3)), **keywords).images
    assert abs(read_pngs(tmp_path / "out") - 255 * expected).max() < 1
    (tmp_path / "prompts.txt").write_text("dog\ncat")
    with pytest.raises(ValueError, match="prompt is"):
        ddim_ext.sample(text_to_image, 3, tmp_path / "out", **options)


def test_an_image_depends_on_its_index_alone_under_a_stochastic_sampler(text_to_image, tmp_path):
    for size in (1, 3):
        ddim_ext.sample(
            text_to_image, 3, tmp_path / str(size), prompt="cat", height=8, width=8, eta=1, batch_size=size, **QUICK
        )
    assert abs(read_pngs(tmp_path / "1") - read_pngs(tmp_path / "3")).max() <= 1


def test_an_edit_follows_both_of_its_prompts(text_to_image, image_folder, tmp_path):
    def edited(source, prompt):
        options = {"height": 8, "width": 8, "num_images": 2, "source_prompt": source, "prompt": prompt, **QUICK}
        return read_pngs(
            ddim_ext.edit(text_to_image, image_folder, output_dir=tmp_path / source / prompt, **options).output_dir
        )

    assert len({edited(*pair).tobytes() for pair in (("cat", "cat"), ("cat", "dog"), ("dog", "dog"))}) == 3


def test_inversion_in_a_stock_pipeline_keeps_a_picture_or_moves_it_to_another_class(tmp_path):
    bags = ddim_ext.sample(DIT, 8, tmp_path / "bags", class_label="bag", guidance_scale=2).output_dir

    def edited(label, scale):
        options = {"source_class": "bag", "class_label": label, "guidance_scale": scale}
        return read_pngs(ddim_ext.edit(DIT, str(bags), output_dir=tmp_path / label, **options).output_dir)

    assert abs(edited("bag", 1) - read_pngs(bags)).mean() < 8
    assert garment_classes(edited("trouser", 3)[:, None] / 255).count(1) >= 6


def test_a_card_keeps_its_prompt_as_text_and_its_snippet_runs(text_to_image, tmp_path, monkeypatch):
    model, prompt = shutil.copytree(text_to_image, tmp_path / "model"), 'cat ``` from_pretrained(".") <b>\n"\''
    write_calibration(str(model), 1, 900, tmp_path / "out", prompt=prompt, height=8, width=8)
    card = (tmp_path / "out" / "README.md").read_text()
    assert "pipeline_tag: text-to-image" in card and card.count("```") == 2
    (tmp_path / "out" / "model").symlink_to(model)
    monkeypatch.chdir(tmp_path / "out")
    calls = []
    monkeypatch.setattr(
        type(diffusers.DiffusionPipeline.from_pretrained(model)),
        "__call__",
        lambda _, **named: calls.append(named) or exit(),
    )
    with pytest.raises(SystemExit):
        exec(re.search("```python(.*?)```", card, re.DOTALL)[1], {})
    assert calls[0]["prompt"] == prompt


@pytest.mark.parametrize(("model", "options"), [(SD3, GUIDED), (DIT, {"guidance_scale": 3.0})])
def test_the_zoos_transformers_are_calibrated_swept_and_sampled(model, options, tmp_path):
    calibration = str(write_calibration(model, 4, 1500, tmp_path / "calibration", **options).output_dir)
    rows = ddim_ext.sweep(model, (calibration, "stock"), 4, 10, output_dir=tmp_path / "sweep", **options).rows
    assert len(rows) > 6 and rows[0]["passes"] == 8 and rows[0]["error"] < min(row["error"] for row in rows[1:])
    ddim_ext.sample(calibration, 10, tmp_path / "out", prompts_file=options.get("prompts_file"))
    found = garment_classes(read_pngs(tmp_path / "out")[:, None] / 255)
    assert sum(label == index for index, label in enumerate(found)) >= 7


def test_a_calibration_gives_way_at_another_guidance_in_a_stock_pipeline():
    model = zoo.flow_transformer()

    def run(scheduler, scale):
        model.pipe.scheduler, keywords = scheduler, model.keywords | {"guidance_scale": scale, "output_type": "latent"}
        return model.pipe(**keywords, num_inference_steps=2, generator=torch.Generator().manual_seed(0)).images

    calibrated = model.calibrate(2, max_network_calls=1100)
    assert [run(calibrated, scale).equal(run(model.ode(), scale)) for scale in (3.0, 5.0)] == [False, True]


def test_the_network_runs_in_half_precision_compiled_and_replayed(tmp_path, request):
    options = {"num_images": 8, "batch_size": 2, "num_inference_steps": 3, **GUIDED}
    ddim_ext.sample(SD3, output_dir=tmp_path / "plain", precision="fp32", **options)
    compiles, recorded = map(request.getfixturevalue, ("compiles", "recorded"))
    ddim_ext.sample(SD3, output_dir=tmp_path / "fast", precision="bf16", **options)
    assert 0 < abs(read_pngs(tmp_path / "fast") - read_pngs(tmp_path / "plain")).mean() < 2
    assert len(compiles) == 1 and recorded


@pytest.mark.parametrize(
    "change",
    [{"_class_name": ["pipeline", "X"]}, {"_class_name": "X"}, {"vae": ["custom", "X"]}, {"vae": ["os", "system"]}, {}],
)
def test_no_code_from_a_repository_runs(change, tmp_path):
    model, sign = shutil.copytree(DIT, tmp_path / "model"), tmp_path / "ran"
    for name in ("pipeline.py", "vae/custom.py", "vae/diffusers.py"):
        (model / name).write_text(f"open({str(sign)!r}, 'w')")
    index = model / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    assert "no code from a repository is run" in error_of("sample", model) and not sign.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([SD3], "needs prompt or prompts_file"),
        ([SD3, "--prompt", "a coat"], "does not run from these options alone"),
        ([DIT, "--height", 64], "takes no height"),
        ([DIT, "--class_label", 1000], "no class '1000'"),
        ([zoo.FOLDER / "latent", "--prompt", "a coat"], "takes no prompts"),
    ],
)
def test_a_wrong_condition_gets_one_line(arguments, cause):
    assert cause in error_of("sample", *arguments)
