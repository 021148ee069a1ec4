import shutil
import unicodedata

import pytest
import torch
from diffusers import UNet2DModel
from helpers import generator, random_images, read_pngs
from safetensors.torch import load_file

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline
from ddim_ext.models.classes import Classes, label_of

SHORT = {"max_train_steps": 1, "model_size": "tiny", "train_batch_size": 2, "class_conditional": True}


def folders(root, *names):
    for name, image in zip(names, random_images(len(names)), strict=True):
        (root / name).mkdir(parents=True)
        image.save(root / name / "image.png")
    return str(root)


def labels(*values, names=None):
    return [label_of(value, "the data", names) for value in values]


def test_numbered_folders_keep_their_numbers_and_add_no_classes(tmp_path, capsys):
    model = str(
        ddim_ext.train(folders(tmp_path / "data", "1", "2", "10"), **SHORT, output_dir=tmp_path / "model").output_dir
    )
    assert (
        f"Read 3 images from {tmp_path / 'data'}, which has no splits; 3 classes: 1, 2, 10\n" in capsys.readouterr().err
    )
    pipe = GeneralizedDDIMPipeline.from_pretrained(model)
    assert pipe.num_classes == 3 and pipe.checked_labels([10, 1, 2], 3).tolist() == [2, 0, 1]
    for name, label in (("each", None), ("ten", 10)):
        ddim_ext.sample(model, 3, tmp_path / name, num_inference_steps=2, class_label=label)
    assert (read_pngs(tmp_path / "each") == read_pngs(tmp_path / "ten")).all((1, 2, 3)).tolist() == [False, False, True]
    with pytest.raises(ValueError, match=r"no class '0'.*1, 2, 10"):
        ddim_ext.sample(model, class_label=0)
    assert "class_labels=1," in (tmp_path / "model" / "README.md").read_text()


def test_names_go_with_the_weights_and_are_matched(tmp_path):
    data = folders(tmp_path / "data", "cat", "dog", "éland")
    ddim_ext.train(data, **SHORT, output_dir=tmp_path / "model")
    short = {"method": "trajectory", "target_steps": 2, "steps_per_stage": 1, "num_eval_images": 1, "num_paths": 1}
    ddim_ext.distill(str(tmp_path / "model"), **short, output_dir=tmp_path / "student")
    UNet2DModel.from_pretrained(tmp_path / "student", subfolder="unet").save_pretrained(tmp_path / "again")
    unet = UNet2DModel.from_pretrained(tmp_path / "again")
    pipe = GeneralizedDDIMPipeline.from_pretrained(tmp_path / "model", unet=unet)
    by_name, by_number = (pipe(None, 2, generator(), None, each, "pt").images for each in ("dog", 1))
    assert by_name.equal(by_number)

    others = folders(tmp_path / "others", "Dog", unicodedata.normalize("NFD", "éland"), "wolf")
    options = {"num_inference_steps": 2, "output_dir": tmp_path / "inverted"}
    with pytest.raises(ValueError, match=r"lacks \(wolf\)"):
        ddim_ext.invert(str(tmp_path / "model"), others, **options)
    shutil.rmtree(tmp_path / "others" / "wolf")
    latents = load_file(ddim_ext.invert(str(tmp_path / "model"), others, **options).latents_file)
    assert latents["class_labels"].equal(torch.tensor([1, 2]))


def test_one_class_is_not_a_conditional_model(tmp_path):
    with pytest.raises(ValueError, match="two or more classes"):
        ddim_ext.train(folders(tmp_path / "data", "cat"), **SHORT, output_dir=tmp_path / "model")


def test_a_model_without_names_keeps_its_numbers():
    assert Classes(range(11)).match(labels("10", "1", 2), "") == [10, 1, 2]
    assert Classes(range(3)).match(labels(1, 2, names=["1", "10", "2"]), "") == [1, 2]
    assert Classes(range(2)).match(labels("dog", "cat"), "") == [1, 0]
    with pytest.raises(ValueError, match="class's number"):
        Classes(range(10)).match(labels("dog", "cat"), "")


def test_a_tables_classes_keep_their_numbers_and_match_by_name():
    classes = Classes.of_data(labels(3, 1, 2, names=["ant", "crane", "crane", "dog"]))
    assert (classes.numbers, classes.names) == ((1, 2, 3), ("crane", "crane", "dog"))
    assert classes.match(labels(2, 1, names=["ant", "crane", "crane"]) + labels(0, names=["dog"]), "") == [2, 1, 3]
