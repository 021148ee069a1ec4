import numpy as np
import pytest
import torch
import zoo
from diffusers import DDIMScheduler, EulerDiscreteScheduler, UniPCMultistepScheduler
from helpers import garment_classes, generator, random_images, read_pngs, rmse
from PIL import Image

import ddim_ext
from ddim_ext import GeneralizedDDIMPipeline, GeneralizedDDIMScheduler
from ddim_ext.io import masks

RIGHT_HALF = (torch.arange(16) >= 8).expand(16, 16)


def loaded(name):
    return GeneralizedDDIMPipeline.from_pretrained(zoo.FOLDER / name, precision="fp32")


def edit(pipe, image, steps, **options):
    return pipe(None, steps, generator(1), image=image, output_type="pt", **options).images


@pytest.fixture(scope="module")
def garments():
    pipe = loaded("v-conditional")
    pipe.null_class = 10
    return pipe(None, 10, generator(), None, torch.arange(16) % 10, "pt", guidance_scale=2).images


@pytest.mark.parametrize("strength", [0.2, 0.5])
def test_strength_is_one_level_under_every_scheduler(garments, strength):
    pipe = loaded("epsilon-linear")
    ode, config = pipe.scheduler, DDIMScheduler(clip_sample=False).config
    converged, calibrated = (
        edit(pipe, garments, 50, strength=strength),
        ddim_ext.calibrate(pipe, 3, max_network_calls=1000),
    )
    stock = [kind.from_config(config) for kind in (DDIMScheduler, EulerDiscreteScheduler, UniPCMultistepScheduler)]
    for pipe.scheduler in (ode, GeneralizedDDIMScheduler.from_config(config), calibrated, *stock):
        seen = []
        found = edit(pipe, garments, 20, strength=strength, callback_on_step_end=lambda *given: seen.append(given[2]))  # noqa: B023
        assert len(seen) == 20 and seen[0] == 1000 * strength - 1 and rmse(found, converged) < 0.03


@pytest.mark.parametrize("name", ["epsilon-cosine", "flow-unet", "edm", "latent"])
def test_a_weaker_edit_changes_less_in_every_family(garments, name):
    pipe = loaded(name)
    pictures = torch.nn.functional.interpolate(garments, pipe.image_shape[1:], mode="bilinear")
    changes = [rmse(edit(pipe, pictures, 5, strength=strength), pictures) for strength in (0, 0.1, 0.5, 1)]
    assert changes[0] == 0 and changes == sorted(changes) and changes[1] < 0.07


@pytest.mark.parametrize("name", ["epsilon-linear", "epsilon-cosine", "flow-unet", "edm"])
@pytest.mark.parametrize("steps", [20, 100])
def test_the_fill_agrees_with_its_surroundings(garments, name, steps):
    def seam(images):
        return (images[..., 8] - images[..., 7]).abs().mean()

    pipe = loaded(name)
    filled = edit(pipe, garments * ~RIGHT_HALF, steps, mask_image=RIGHT_HALF)
    blind = edit(pipe, garments, 10, strength=1).where(RIGHT_HALF, garments)
    assert filled[..., :8].equal(garments[..., :8]) and seam(filled) < 1.25 * seam(garments) < 0.5 * seam(blind)


@pytest.mark.parametrize("name", ["epsilon-linear", "latent"])
def test_outside_the_mask_every_pixel_comes_back(name):
    pipe = loaded(name)
    side = pipe.image_shape[1]
    picture, mask = random_images(1, side)[0].convert("L"), Image.new("L", (side, side))
    assert pipe(image=picture, mask_image=mask).images[0].tobytes() == picture.tobytes()
    mask.paste(255, (3, 5, 9, 11))
    changed = np.array(pipe(num_inference_steps=3, image=picture, mask_image=mask).images[0]) != np.array(picture)
    assert changed.any() and not changed[np.array(mask) == 0].any()


def drawn(mode, background, brush, size=(16, 16)):
    mask = Image.new(mode, size, background) if background != "photo" else random_images(1, 16)[0].convert(mode)
    mask.paste(brush, (size[0] // 2, 0, *size))
    return mask


@pytest.mark.parametrize(
    "mask",
    [
        *(drawn("1", 0, 1), drawn("L", 0, 1), drawn("I;16", 0, 65535), drawn("RGB", "black", "red")),
        *(drawn("L", 9, 240, (100, 37)), drawn("L", 0, 255, (2, 1)), drawn("RGBA", "black", "white")),
        *(
            drawn("RGBA", (255, 255, 255, 0), "white"),
            drawn("RGBA", (0, 0, 0, 0), "lime"),
            drawn("LA", (0, 0), (255, 255)),
        ),
        *(drawn("RGBA", "photo", (0, 0, 0, 0)), drawn("RGBA", "black", (0, 0, 0, 0)), RIGHT_HALF.byte() * 255),
    ],
)
def test_any_ordinary_picture_is_a_mask(mask):
    assert masks.as_batch(mask, Image.new("L", (16, 16)), (1, 1, 16, 16))[0, 0].equal(RIGHT_HALF)


def test_a_mask_is_cropped_as_its_picture_is():
    mask = Image.new("L", (4, 4))
    mask.paste(255, (0, 0, 1, 4))  # a quarter of the picture's width, which the crop cuts off
    assert not masks.as_batch(mask, Image.new("L", (48, 16)), (1, 1, 16, 16)).any()


@pytest.mark.parametrize("strength", [0.6, 1])
def test_inversion_keeps_a_picture_or_moves_it_to_another_class(garments, strength):
    pipe, labels = loaded("v-conditional"), torch.arange(16) % 10
    pipe.null_class, options = 10, {"strength": strength, "source_labels": labels}
    assert rmse(edit(pipe, garments, 10, class_labels=labels, **options), garments) < 0.02
    assert garment_classes(edit(pipe, garments, 10, class_labels=1, guidance_scale=4, **options)).count(1) >= 11


def test_the_command_edits_a_folder_with_a_mask_for_each_picture(checkpoint, tmp_path):
    pictures = dict(zip(("=a", "b", "c"), random_images(3), strict=True))
    for folder in ("pictures", "masks"):
        (tmp_path / folder).mkdir()
    for width, (name, picture) in enumerate(pictures.items()):
        picture.save(tmp_path / "pictures" / f"{name}.png")
        Image.fromarray(np.tile(np.arange(8) < width, (8, 1))).save(tmp_path / "masks" / f"{name}.bmp")

    def run(out, **options):
        options |= {"mask": tmp_path / "masks", "num_inference_steps": 3, "precision": "fp32"}
        return ddim_ext.edit(checkpoint, str(tmp_path / "pictures"), output_dir=tmp_path / out, **options)

    run("out")
    changed = read_pngs(tmp_path / "out") != read_pngs(tmp_path / "pictures")
    assert changed.any((1, 3)).sum(1).tolist() == [0, 1, 2]
    assert "000000.png,'=a.png" in (tmp_path / "out" / "sources.csv").read_text()
    run("single", batch_size=1)
    (tmp_path / "out" / "000001.png").unlink()
    assert run("out").num_new == 1 and abs(read_pngs(tmp_path / "out") - read_pngs(tmp_path / "single")).max() <= 1
    (tmp_path / "masks" / "b.bmp").unlink()
    with pytest.raises(ValueError, match=r"no mask named as b\.png"):
        run("other")
