"""Writes data sets from lists of names. Image n is filled with the value n, so a test can say which were read."""

import io
import tarfile
import zipfile

import datasets
import numpy as np
from PIL import Image

from ddim_ext.data.sources import open_images
from ddim_ext.options import DataOptions


def picture(number):
    return Image.new("RGB", (8, 8), (number,) * 3)


def encoded(number):
    picture(number).save(content := io.BytesIO(), "png")
    return content.getvalue()


def table(numbers, labels=None, names=None):
    columns = {"image": [picture(each) for each in numbers]} | ({"label": labels} if labels else {})
    dataset = datasets.Dataset.from_dict(columns)
    return dataset.cast_column("label", datasets.ClassLabel(names=names)) if names else dataset


def stack(*numbers):
    return np.stack([np.array(picture(each)) for each in numbers])


def write(root, files):
    """A number is a picture, a dictionary an archive, and a data set a Parquet file."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, datasets.Dataset):
            content.to_parquet(path)
        elif isinstance(content, np.ndarray):
            np.save(path, content)
        elif name.endswith(".npz"):
            np.savez(path, **content)
        elif name.endswith(".zip"):
            with zipfile.ZipFile(path, "w") as archive:
                for member, each in content.items():
                    archive.writestr(member, _bytes(each))
        elif isinstance(content, dict):
            with tarfile.open(path, "w:gz" if name.endswith("gz") else "w") as archive:
                for member, each in content.items():
                    (header := tarfile.TarInfo(member)).size = len(_bytes(each))
                    archive.addfile(header, io.BytesIO(_bytes(each)))
        else:
            path.write_bytes(_bytes(content))
    return root


def _bytes(content):
    return encoded(content) if isinstance(content, int) else content.encode() if isinstance(content, str) else content


def read(source, labelled=False, **options):
    """The numbers of the images, or each one's class name by its number."""
    images = open_images(source, DataOptions(**options))
    numbers = [int(images.pixels(index)[0, 0, 0]) for index in range(len(images))]
    if not labelled:
        return sorted(numbers)
    assert len(set(numbers)) == len(numbers)
    return dict(zip(numbers, (label.name for label in images.labels("label")), strict=True))
