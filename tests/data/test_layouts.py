"""Folders as public data sets ship them give what `datasets` gives, unless a reason to differ is stated."""

import json
import os
import pickle
import unicodedata

import datasets
import numpy as np
import pytest
from layouts import encoded, read, stack, table, write

from ddim_ext.data.sources import open_each, open_images
from ddim_ext.options import DataOptions


def pictures(*names):
    return {name: number for number, name in enumerate(names, 1)}


def lines(*rows):
    return "".join(json.dumps(dict(zip(("file_name", "label"), row, strict=True))) + "\n" for row in rows)


PETS = ["cat", "dog"]
CONFIGS = """---
configs:
- config_name: small
  default: true
  data_files:
  - {split: train, path: small/a-*}
  - {split: test, path: small/b-*}
- config_name: large
  data_dir: large
---
"""
LIKE_DATASETS = {
    "FFHQ, flat": pictures("00000.png", "00001.png"),
    "Caltech-101": pictures("ant/1.png", "ant/2.png", "bass/1.png"),
    "ImageNet": pictures("train/n01/1.png", "train/n02/1.png", "val/n01/2.png", "val/n02/2.png"),
    "AFHQ": pictures("afhq/train/cat/1.png", "afhq/train/dog/1.png", "afhq/val/cat/2.png", "afhq/val/dog/2.png"),
    "MNIST as PNG": pictures("training/0/1.png", "training/1/1.png", "testing/0/2.png", "testing/1/2.png"),
    "COCO": pictures("train2017/1.png", "val2017/2.png", "test2017/3.png") | {"annotations/a.txt": ""},
    "Dogs vs. Cats": pictures("train/cat.0.png", "train/dog.0.png", "test1/1.png"),
    "Intel scenes": pictures(*(f"seg_{s}/seg_{s}/{c}/1.png" for s in ("train", "test") for c in ("sea", "forest"))),
    "DIV2K": pictures("DIV2K_train_HR/1.png", "DIV2K_valid_HR/2.png"),
    "Roboflow": pictures(*(f"{split}/{name}/1.png" for split in ("train", "valid", "test") for name in PETS)),
    "Kaggle": pictures("train_images/1.png", "test_images/2.png") | {"sample_submission.txt": ""},
    "CelebA": {"img_align_celeba.zip": pictures("img_align_celeba/1.png", "img_align_celeba/2.png")},
    "DIV2K as zips": {"train.zip": {"1.png": 1, "2.png": 2}, "test.zip": {"1.png": 3}},
    "metadata.csv": pictures("a.png", "b.png", "unlisted.png")
    | {"metadata.csv": "file_name,label\nb.png,cat\na.png,dog\n"},
    "metadata.jsonl in each split": pictures("train/a.png", "train/b.png", "test/a.png")
    | {"train/metadata.jsonl": lines(("a.png", 3), ("b.png", 1)), "test/metadata.jsonl": lines(("a.png", 1))},
    "metadata in a zip": {
        "data.zip": pictures("i/a.png", "i/b.png") | {"metadata.csv": "file_name,label\ni/a.png,x\ni/b.png,y"}
    },
    "the Hub's Parquet": {
        "data/train-00000-of-00002.parquet": table([1], [1], PETS),
        "data/train-00001-of-00002.parquet": table([2], [0], PETS),
        "data/test-00000-of-00001.parquet": table([3], [0], PETS),
        "data/unlabeled-00000-of-00001.parquet": table([4], [1], PETS),
    },
    "Parquet named for its split": {
        "mnist_train.parquet": table([1, 2], [0, 1]),
        "mnist_test.parquet": table([3], [1]),
    },
    "Parquet in a split's folder": {
        "train/data-00000-of-00001.parquet": table([1, 2]),
        "test/data-00000-of-00001.parquet": table([3]),
    },
    "configs in a card": {"README.md": CONFIGS}
    | {f"{name}.parquet": table([number]) for name, number in pictures("small/a-0", "small/b-0", "large/x").items()},
}


@pytest.mark.parametrize("name", LIKE_DATASETS)
def test_a_layout_gives_what_datasets_gives(name, tmp_path):
    root = write(tmp_path / "set", LIKE_DATASETS[name])
    loaded = datasets.load_dataset(str(root), cache_dir=tmp_path / "cache")
    assert read(root) == read(root, split="train")
    for split, rows in loaded.items():
        numbers = [row["image"].getpixel((0, 0))[0] for row in rows]
        assert read(root, split=split) == sorted(numbers)
        names = getattr(rows.features.get("label"), "names", None)
        # `datasets` takes a split's own folder for a class where there is no other.
        if "label" in rows.features and not any("train" in each for each in names or ()):
            labels = [str(names[each] if names else each) for each in rows["label"]]
            assert read(root, labelled=True, split=split) == dict(zip(numbers, labels, strict=True))


CAT_AND_DOG = {1: "cat", 2: "dog"}
DIFFERENCES = {
    "a picture's own name never drops it": (pictures("a.png", "my_test.png", "train-1.png"), [1, 2, 3], None),
    "case does not hide a split": (
        pictures("Training/cat/1.png", "Training/dog/1.png", "Test/cat/1.png"),
        CAT_AND_DOG,
        [3],
    ),
    "nor does CycleGAN's suffix": (pictures("trainA/1.png", "trainB/1.png", "testA/1.png"), {1: "A", 2: "B"}, [3]),
    "Tiny ImageNet's classes are further out": (
        pictures("train/cat/images/1.png", "train/dog/images/1.png", "test/images/1.png"),
        CAT_AND_DOG,
        [3],
    ),
    "splits inside classes": (pictures("cat/train/1.png", "dog/train/1.png", "cat/test/1.png"), CAT_AND_DOG, [3]),
    "CIFAR-100 has a class called train": (
        pictures("bus/1.png", "tank/1.png", "train/1.png"),
        {1: "bus", 2: "tank", 3: "train"},
        None,
    ),
    "and test pictures of it": (
        pictures("train/bus/1.png", "train/train/1.png", "test/train/1.png"),
        {1: "bus", 2: "train"},
        [3],
    ),
    "ImageNet's names hold such words": (
        pictures("bullet_train/1.png", "cat/1.png", "test_tube/1.png"),
        [1, 2, 3],
        None,
    ),
    "Carvana's masks are not more training images": (
        pictures("train/1.png", "train_masks/1.png", "test/1.png"),
        [1],
        [3],
    ),
    "what is not held out is for training": (pictures("cat/1.png", "dog/1.png", "test/1.png"), CAT_AND_DOG, [3]),
    "a folder may only wrap the splits": (pictures("test_run/train/1.png", "test_run/test/1.png"), [1], [2]),
    "a class may have subfolders": (
        pictures("cat/young/1.png", "dog/1.png", "cat/1.png"),
        CAT_AND_DOG | {3: "cat"},
        None,
    ),
    "or lie at any depth": (pictures("pets/cat/1.png", "dog/1.png"), CAT_AND_DOG, None),
    "words may run together": (pictures("traindata/1.png", "testimages/1.png"), [1], [2]),
    "a zip may have backslashes": (
        {"a.zip": pictures("train\\cat\\1.png", "train\\dog\\1.png", "test\\cat\\1.png")},
        CAT_AND_DOG,
        [3],
    ),
    "WebDataset's classes are files": (
        {"0.tar": {"a.png": 1, "a.cls": "4"}, "1.tar": {"b.png": 2, "b.cls": "2\n"}},
        {1: "4", 2: "2"},
        None,
    ),
    "a preview is not the data": ({"x.npy": stack(1, 2), "preview.png": 9}, [1, 2], None),
    "nor is a table of names": (
        {"a.parquet": datasets.Dataset.from_dict({"name": PETS}), "b.parquet": table([1]), "c.png": 9},
        [1],
        None,
    ),
    "an array may be one picture": (
        {f"{name}/0.npy": stack(number)[0].T for number, name in CAT_AND_DOG.items()},
        CAT_AND_DOG,
        None,
    ),
    "a table's column can hold a row out": (
        {"a.parquet": table([1, 2]).add_column("split", ["test", "train"])},
        [2],
        [1],
    ),
    "metadata may leave folders out": (
        pictures("x/a.png", "y/b.png") | {"metadata.csv": "filename,class\na.png,cat\nb.png,dog"},
        CAT_AND_DOG,
        None,
    ),
    "or be about something else": (
        pictures("cat/1.png", "dog/1.png") | {"metadata.csv": "id,age\n1,2"},
        CAT_AND_DOG,
        None,
    ),
    "it fails on class folders in zips of splits": (
        {"train.zip": {"cat/1.png": 1, "dog/1.png": 2}, "test.zip": {"cat/1.png": 3}},
        CAT_AND_DOG,
        [3],
    ),
    "Imagenette's tar holds a folder": (
        {"set.tgz": pictures("set/train/cat/1.png", "set/train/dog/1.png", "set/test/dog/1.png")},
        CAT_AND_DOG,
        [3],
    ),
    "an archive beside its contents counts once": (
        {"archive.zip": {"x/deleted.png": 9, "x/cat/1.png": 1, "x/dog/1.png": 2}} | pictures("cat/1.png", "dog/1.png"),
        CAT_AND_DOG,
        None,
    ),
    "a column can hold a picture out": (
        pictures("a.png", "b.png", "c.png")
        | {"metadata.csv": "file_name,label,split\na.png,cat,train\nb.png,dog,train\nc.png,dog,test"},
        CAT_AND_DOG,
        [3],
    ),
    "no table is dropped for its name": (
        {"part [0].parquet": table([1]), "my test shots.parquet": table([2])},
        [1, 2],
        None,
    ),
    "Keras's arrays": (
        {"mnist.npz": {"x_train": stack(1, 2)[..., 0], "y_train": [7, 4], "x_test": stack(3)[..., 0], "y_test": [0]}},
        {1: "7", 2: "4"},
        [3],
    ),
    "MedMNIST's arrays": (
        {
            "a.npz": {
                "train_images": stack(1, 2),
                "train_labels": [[0], [1]],
                "test_images": stack(3),
                "test_labels": [[0]],
            }
        },
        {1: "0", 2: "1"},
        [3],
    ),
    "ADM's samples": ({"samples.npz": {"arr_0": stack(1, 2), "arr_1": [5, 6]}}, {1: "5", 2: "6"}, None),
    "torch's floats": ({"images.npy": stack(1, 2).transpose(0, 3, 1, 2) / 127.5 - 1}, [1, 2], None),
}


@pytest.mark.parametrize("reason", DIFFERENCES)
def test_a_layout_that_datasets_would_misread(reason, tmp_path):
    files, train, test = DIFFERENCES[reason]
    root = write(tmp_path / "set", files)
    for source in {root, root / next(iter(files)) if len(files) == 1 else root}:
        assert read(source, labelled=isinstance(train, dict)) == train
        if test is None:
            with pytest.raises(ValueError, match="no split 'test'"):
                read(source, split="test")
        else:
            assert read(source, split="test") == test
            assert read(source, split="all") == sorted({*read(source, split="all"), *train, *test})


def test_a_saved_data_set_and_a_cards_other_config(tmp_path):
    splits = datasets.DatasetDict(train=table([1, 2], [0, 1], PETS), holdout=table([3], [0], PETS))
    splits.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: row)  # which leaves its cache files there
    assert read(tmp_path / "saved", labelled=True) == read(tmp_path / "saved" / "train", labelled=True) == CAT_AND_DOG
    assert read(tmp_path) == [1, 2]
    assert read(tmp_path / "saved", split="holdout") == [3]
    root = write(tmp_path / "configs", LIKE_DATASETS["configs in a card"])
    assert read(root, dataset_config_name="large") == [3]
    with pytest.raises(ValueError, match="among small, large"):
        read(root, dataset_config_name="medium")


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({}, {}, "holds no images"),
        (pictures("a.png"), {"dataset_config_name": "x"}, "no config"),
        (pictures("train/1.png", "train/2.png", "train/3.png", "docs/1.png", "plots/1.png"), {}, "train or all"),
        ({"train.parquet": "cut short"}, {}, "damaged"),
        ({"a.zip": {}, "b.tar.gz": "cut short"}, {}, r"b\.tar\.gz is damaged"),
        ({"a.npy": np.zeros((5, 784))}, {}, "no array has the shape"),
        ({"a.npy": np.array([{}])}, {}, "no array has the shape"),
        ({"a.npz": {"images": stack(1), "masks": stack(2)}}, {}, "image_column"),
        ({"a.parquet": table([1])}, {"image_column": "x"}, "no image column 'x'"),
        (pictures("test/1.png", "val/1.png"), {}, "choose one of test, validation"),
        (pictures("train/1.png", "test/1.png"), {"split": "dev"}, "no split 'dev'"),
        (pictures("train/1.png", "car/1.png"), {}, "set split to train or all"),
        (pictures("train/1.png", "test/1.png"), {"labelled": True}, "folder named for its class"),
        (pictures("a.png") | {"metadata.csv": "file_name\n../b.png"}, {}, "not there"),
        (pictures("a.png") | {"metadata.csv": "file_name,label\na.png,x,y"}, {}, "line 2 has more cells"),
        (pictures("a.png") | {"metadata.csv": "file_name,label\na.png,é".encode("cp1252")}, {}, "not UTF-8"),
        (pictures("a.png") | {"metadata.csv": "file_name,label\na.png,"}, {"labelled": True}, "a.png.*needs a name"),
        (pictures("a.png") | {"metadata.csv": "file_name,label\na.png,x\na.png,y"}, {"labelled": True}, "several"),
        (pictures("a.png") | {"metadata.csv": "path,label\na.png,y"}, {"labelled": True}, "file_name column"),
        ({"a.parquet": table([1], [-1], PETS)}, {"labelled": True}, "holds '-1'"),
    ],
)
def test_data_that_cannot_be_read_is_refused(files, options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(write(tmp_path, files), **options)


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label\nsub/é.png,NA\nb.png,7\n",
        "\ufeffFile Name;Label;\r\n;;\r\nsub\\é.png;NA;\r\n\r\nb.png;7,0;\r\n;;\r\n",
        'sep=;\n"label";"file_name"\n" NA ";"./sub/é.png"\n"7";"b.png"',
        unicodedata.normalize("NFD", "file_name\tlabel\rsub/é.png\tNA\rb.png\t7.0\rb.png\t7\r"),
    ],
)
def test_metadata_as_a_spreadsheet_saves_it(text, tmp_path):
    assert read(write(tmp_path, pictures("sub/é.png", "b.png") | {"metadata.csv": text}), True) == {1: "NA", 2: "7"}


def test_strays_links_and_jobs_are_not_data(tmp_path):
    strays = (".DS_Store", "._a.png", "notes.txt", "Thumbs.db", "__MACOSX/x.png", ".cache/y.png")
    settings = {job: json.dumps({"format_version": 1, "settings": {"job": job}}) for job in ("train", "sample")}
    jobs = {
        f"out/{job}/{name}": each for job in settings for name, each in (("settings.json", settings[job]), ("0.png", 9))
    }
    write(tmp_path, pictures("v2/a.png", "v3/b.png") | dict.fromkeys(strays, "not an image") | jobs)
    for link, target in (
        ("latest", "v2"),
        ("v2/loop", ""),
        ("v2/next", "v3"),
        ("v3/last", "v2"),
        ("v3/c.png", "v2/a.png"),
    ):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert read(tmp_path, labelled=True) == {1: "v2", 2: "v3"}
    assert read(tmp_path / "out") == read(tmp_path / "out" / "sample") == [9]


def test_splits_made_of_links_are_whole(tmp_path):
    write(tmp_path, pictures("every/1.png", "every/2.png"))
    for split, name in (("train", "1.png"), ("test", "2.png")):
        (tmp_path / split).mkdir()
        (tmp_path / split / name).symlink_to(tmp_path / "every" / name)
    assert (read(tmp_path), read(tmp_path, split="test")) == ([1], [2])
    for split, name in (("train", "cat"), ("test", "dog")):
        (tmp_path / split).rename(tmp_path / name)
    assert read(tmp_path, labelled=True) == CAT_AND_DOG


@pytest.mark.parametrize("name", ["rows.parquet", "rows.zip"])
def test_a_file_replaced_with_its_old_time_gives_its_new_images(name, tmp_path):
    for number in (1, 2):
        write(tmp_path, {name: table([number]) if name.endswith("parquet") else {"a.png": number}})
        os.utime(tmp_path / name, (0, 0))
        assert read(tmp_path) == [number]


def test_a_set_without_splits_is_whole_beside_one_that_has_them(tmp_path):
    write(tmp_path, pictures("samples/1.png", "samples/2.png", "real/train/1.png", "real/test/1.png"))
    assert list(map(len, open_each([tmp_path / "samples", tmp_path / "real"], DataOptions(split="test")))) == [2, 1]
    assert read(tmp_path / "real" / "test", split="test") == [4]


def test_a_loaders_worker_gets_no_copy_of_the_images(tmp_path):
    noise = np.random.default_rng(0).bytes(100_000)
    datasets.Dataset.from_dict({"image": [{"bytes": encoded(1) + noise, "path": None}]}).to_parquet(
        tmp_path / "a.parquet"
    )
    np.save(tmp_path / "a.npy", np.frombuffer(noise, np.uint8).reshape(10, 100, 100))
    for name in ("a.parquet", "a.npy"):
        survey = (images := open_images(tmp_path / name)).survey()
        assert len(sent := pickle.dumps(images)) < 10_000 and pickle.loads(sent).survey() == survey
