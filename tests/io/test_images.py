"""A folder as people keep it gives the pixels of a clean one."""

import io
import struct
import zlib

import datasets
import numpy as np
import pytest
import torch
from helpers import random_images
from PIL import ExifTags, Image

from ddim_ext.io.images import open_images

COLOUR = random_images(1)[0].crop((0, 0, 8, 6))
GREY = COLOUR.convert("L")


def pixels_of(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def all_pixels(source, **options):
    images = open_images(source, **options)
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


def test_strays_are_skipped_and_no_name_drops_an_image(tmp_path):
    names = ["a.png", "my_test.png", "test/b.png", "train-1.png", "train/c.png", "val.png"]
    images = random_images(len(names))
    for name, image in zip(names, images, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    for stray in (
        ".DS_Store",
        "._a.png",
        "notes.txt",
        "metadata.parquet",
        "Thumbs.db",
        "__MACOSX/x.png",
        ".cache/y.png",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "train" / "loop").symlink_to(tmp_path)
    assert torch.equal(all_pixels(tmp_path), torch.stack([pixels_of(image) for image in images]))
    assert torch.equal(all_pixels(tmp_path, split="test")[0], pixels_of(images[2]))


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


def write_parquet(path, **columns):
    datasets.Dataset.from_dict(columns).to_parquet(path)


def test_parquet_splits_and_columns(tmp_path):
    images = random_images(4)
    write_parquet(tmp_path / "train-00000-of-00001.parquet", img=images[:3], label=[2, 0, 1])
    write_parquet(tmp_path / "test.parquet", img=images[3:], mask=images[:1])
    assert torch.equal(all_pixels(tmp_path), torch.stack([pixels_of(image) for image in images[:3]]))
    assert open_images(tmp_path).labels("label") == [2, 0, 1]
    assert torch.equal(all_pixels(tmp_path, split="test", image_column="mask")[0], pixels_of(images[0]))
    for options, cause in [
        ({"split": "test"}, "image_column"),
        ({"split": "dev"}, "no split"),
        ({"image_column": "x"}, "'x'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            open_images(tmp_path, **options)


def test_no_parquet_file_is_dropped_for_its_name(tmp_path):
    for name in ("part [0].parquet", "my test shots.parquet"):
        write_parquet(tmp_path / name, image=random_images(2))
    assert len(open_images(tmp_path)) == 4


def test_a_hub_data_set_goes_through_datasets(monkeypatch):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"image": [COLOUR]}))
    monkeypatch.setattr(datasets, "load_dataset", {"someone/pictures": splits}.get)
    assert torch.equal(all_pixels("someone/pictures")[0], pixels_of(COLOUR))


def test_missing_empty_and_damaged_data_are_refused(tmp_path):
    with pytest.raises(OSError, match="not a file or a folder"):
        open_images(tmp_path / "missing")
    with pytest.raises(ValueError, match="holds no images"):
        open_images(tmp_path)
    (tmp_path / "train.parquet").write_text("cut short")
    with pytest.raises(ValueError, match="damaged"):
        open_images(tmp_path)


def test_a_split_is_never_merged_with_others(tmp_path):
    for count, name in enumerate(("train", "test", "extra"), 1):
        write_parquet(tmp_path / "tables" / f"{name}-00000-of-00001.parquet", image=random_images(count))
        (tmp_path / "loose" / "data" / name).mkdir(parents=True)
        COLOUR.save(tmp_path / "loose" / "data" / name / "image.png")
    assert [len(open_images(tmp_path / "tables", split=split)) for split in (None, "test", "extra")] == [1, 2, 3]
    assert len(open_images(tmp_path / "loose", split="test")) == 1
    with pytest.raises(ValueError, match="no split 'dev'"):
        open_images(tmp_path / "loose", split="dev")


def test_class_names_are_numbered_only_when_all_are_there(image_folder):
    assert open_images(image_folder).labels("label", 3) == [0] * 4 + [1] * 4 + [2] * 4
    with pytest.raises(ValueError, match="class's number"):
        open_images(image_folder).labels("label", 10)
