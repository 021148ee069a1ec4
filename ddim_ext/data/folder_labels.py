"""Classes from the names of folders."""

from collections.abc import Mapping

from ddim_ext.data.splits import FILLER_WORDS, Place
from ddim_ext.models.classes import Label, label_of


def folder_labels(places: Mapping[str, Place]) -> dict[str, Label] | None:
    """Each folder's class: its innermost name that tells it from others, such as `cat` in `cat/images`."""
    names = {folder: _without_filler(place) for folder, place in places.items()}
    if not all(names.values()):
        return None
    while (
        len({place[-1] for place in names.values()}) == 1 < len({*names.values()}) and min(map(len, names.values())) > 1
    ):
        names = {folder: place[:-1] for folder, place in names.items()}
    # A folder that holds pictures itself is a class, and its subfolders belong to it.
    own = {*names.values()}
    return {
        folder: label_of(next(name for depth, name in enumerate(place, 1) if place[:depth] in own), folder)
        for folder, place in names.items()
    }


def _without_filler(place: Place) -> Place:
    return _without_filler(place[:-1]) if place and place[-1].lower() in FILLER_WORDS - {"photos"} else place
