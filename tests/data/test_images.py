"""An image as people save it gives the pixels of a clean one."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from helpers import random_images
from PIL import ExifTags, Image, ImageCms

from ddim_ext.data import fitted
from ddim_ext.data.sources import open_images
from ddim_ext.io import pixels

COLOUR = random_images(1)[0].crop((0, 0, 8, 6))
GREY = COLOUR.convert("L")


def pixels_of(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def all_pixels(source):
    images = open_images(source)
    return torch.stack([images.pixels(index) for index in range(len(images))])


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return COLOUR.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "clean"),
    [
        ("upper.PNG", COLOUR, {}, COLOUR),
        ("a b/Été [1]/naïve #2.png", COLOUR, {}, COLOUR),
        ("turned.png", *turned(), COLOUR),
        ("turned.tiff", *turned(), COLOUR),
        ("palette.png", COLOUR.quantize(64, Image.Quantize.MAXCOVERAGE), {}, COLOUR),
        ("alpha.png", COLOUR.convert("RGBA"), {}, COLOUR),
        ("clear.png", Image.new("RGBA", (8, 6), (9, 99, 9, 0)), {}, Image.new("RGB", (8, 6), "white")),
        ("clear.gif", Image.new("P", (8, 6)), {"transparency": 0}, Image.new("RGB", (8, 6), "white")),
        ("grey.png", GREY, {}, GREY),
        ("grey-alpha.png", GREY.convert("LA"), {}, GREY),
        ("cmyk.tif", COLOUR.convert("CMYK"), {}, COLOUR),
        ("1-bit.png", GREY.convert("1"), {}, GREY.convert("1")),
        ("16-bit.png", Image.fromarray(np.array(GREY).astype(np.uint16) * 257), {}, GREY),
        ("16-bit.tif", Image.fromarray(np.array(GREY).astype(">u2") * 257), {}, GREY),
        ("dark.pgm", Image.new("I;16", (8, 6), 200), {}, Image.new("L", (8, 6), 1)),
        ("float.tif", Image.fromarray(np.array(GREY).astype(np.float32) / 255), {}, GREY),
        ("float-255.tif", GREY.convert("F"), {}, GREY),
        ("32-bit.tif", GREY.convert("I"), {}, GREY),
        ("lossless.webp", COLOUR, {"lossless": True}, COLOUR),
        ("really-a-png.jpg", COLOUR, {"format": "png"}, COLOUR),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_way_of_saving_gives_the_clean_pixels(tmp_path, name, image, options, clean):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(tmp_path / name, **options)
    assert torch.equal(all_pixels(tmp_path), pixels_of(clean)[None])


def test_mixed_sizes_are_fitted_by_their_centre(tmp_path):
    wide = Image.new("RGB", (24, 6), "red")
    wide.paste(COLOUR, (8, 0))
    wide.save(tmp_path / "a.png")
    Image.new("RGB", (80, 60), "blue").save(tmp_path / "b.png")
    expected = torch.stack([pixels_of(COLOUR), pixels_of(Image.new("RGB", (8, 6), "blue"))])
    assert torch.equal(open_images(tmp_path).batch([0, 1], (3, 6, 8)), expected)


@pytest.mark.parametrize("length", [0, 20, 100])
def test_a_damaged_image_is_named(tmp_path, length):
    COLOUR.save(tmp_path / "broken.png")
    (tmp_path / "broken.png").write_bytes((tmp_path / "broken.png").read_bytes()[:length])
    with pytest.raises(ValueError, match=r"broken\.png is damaged"):
        all_pixels(tmp_path)


@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, side):
    small = io.BytesIO()
    COLOUR.save(small, "png")
    header = b"IHDR" + struct.pack(">II", side, side) + small.getvalue()[24:29]
    content = small.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + small.getvalue()[33:]
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"huge\.png is past the limit"):
        open_images(tmp_path).survey()


def floats(low, high, seed=0):
    """A float image on this scale, and its 8-bit original."""
    grey = random_images(1, seed=seed)[0].convert("L")
    return np.array(grey, np.float32) / 255 * (high - low) + low, grey


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255), (0, 65535)])
def test_floats_share_one_scale_that_a_little_overshoot_does_not_change(tmp_path, low, high):
    values, grey = floats(low, high)
    values[0, 0], _ = 1.01 * high, grey.putpixel((0, 0), 255)
    Image.fromarray(values).save(tmp_path / "a.tif")
    Image.fromarray(np.full((8, 8), low + (high - low) / 255, np.float32)).save(tmp_path / "dark.tif")
    assert all_pixels(tmp_path).equal(torch.stack([pixels_of(grey), torch.ones(3, 8, 8).byte()]))


@pytest.mark.parametrize(
    ("scale", "pixel", "cause"),
    [((0, 1), np.nan, "NaN"), ((0, 1), np.inf, "infinite"), ((0, 1), 90, "rescale"), ((-2.1, 2.6), 0, "rescale")],
)
def test_floats_on_no_usual_scale_are_refused(tmp_path, scale, pixel, cause):
    values, _ = floats(*scale)
    values[0, 0] = pixel
    Image.fromarray(values).save(tmp_path / "odd.tif")
    with pytest.raises(ValueError, match=rf"odd\.tif.*{cause}"):
        open_images(tmp_path).survey()


def test_a_stack_gives_every_page_and_an_animation_its_first_frame(tmp_path):
    frames = [image.convert("L") for image in random_images(20)]
    for name in ("a.gif", "b.png", "c.webp", "stack.tiff"):
        frames[0].save(tmp_path / name, save_all=True, append_images=frames[1:], lossless=True)
    assert all_pixels(tmp_path).equal(torch.stack([pixels_of(each) for each in [frames[0]] * 3 + frames]))
    assert open_images(tmp_path).short_name(22) == "stack.tiff, page 20"


def with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied(tmp_path, mode):
    stored = COLOUR.quantize(64, Image.Quantize.MAXCOVERAGE) if mode == "P" else COLOUR.convert(mode)
    stored.save(tmp_path / "a.png", icc_profile=with_red_and_blue_swapped())
    assert (all_pixels(tmp_path)[0].int() - pixels_of(COLOUR).flip(0)).abs().max() <= 1


def test_an_srgb_or_damaged_profile_changes_nothing(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    COLOUR.save(tmp_path / "a.png", icc_profile=srgb)
    COLOUR.save(tmp_path / "b.png", icc_profile=srgb[:100])
    COLOUR.convert("CMYK").save(tmp_path / "c.tif", icc_profile=srgb)
    assert all_pixels(tmp_path).equal(pixels_of(COLOUR).expand(3, -1, -1, -1))


def test_a_large_image_is_decoded_once_and_again_when_it_changes(tmp_path, monkeypatch):
    decoded, decode = [], pixels.to_pixels
    monkeypatch.setattr(pixels, "to_pixels", lambda *arguments: decoded.append(1) or decode(*arguments))
    monkeypatch.setattr(fitted, "HF_ASSETS_CACHE", tmp_path / ".cache")

    def check(seed, decodes):
        random_images(1, 200, seed)[0].save(tmp_path / "large.jpg")
        images = open_images(tmp_path)
        expected = images.batch([0, 0], (3, 8, 6))
        decoded.clear()
        assert fitted.FittedImages(images, images.survey(), (3, 8, 6)).batch([0, 0]).equal(expected)
        assert len(decoded) == decodes

    check(0, decodes=1)
    check(0, decodes=0)
    check(1, decodes=1)
    for path in (tmp_path / ".cache").glob("*/fitted/*/*/*"):
        path.write_bytes(b"cut")
    check(1, decodes=1)
