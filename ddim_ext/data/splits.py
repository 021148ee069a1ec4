"""Which split a folder or a table belongs to, by its name. The words are those that `datasets` knows."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ddim_ext.data.unpacking import ARCHIVE_SUFFIX

type Place = tuple[str, ...]  # the names on the way from a data set's root to a folder or a table

ALL = "all"
FILLER_WORDS = {"data", "dataset", "files", "image", "images", "img", "imgs", "jpeg", "jpg", "photos", "png", "set"}
_HELD_APART = {"extra", "holdout", "heldout", "unlabeled", "unlabelled"}  # splits, where they stand beside one
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_a-zA-Z]+")
_SHARD = re.compile(r"(.+?)-\d+-of-\d+.*")


class Chosen(NamedTuple):
    split: str | None
    """None where the data set has no splits."""
    places: dict[Place, Place]
    """Those of the split, each with the names in it that could be a class's."""


class _Name(NamedTuple):
    split: str | None
    rest: str
    """What else the name says: `A` in `trainA`, and nothing in `train_images`."""


@cache
def _splits_by_word() -> dict[str, str]:
    from datasets.data_files import SPLIT_KEYWORDS

    return {
        word + end: str(split)
        for split, words in SPLIT_KEYWORDS.items()
        for word in words
        for end in ("", *FILLER_WORDS)
    }


def usual_name(split: str) -> str:
    """`validation` for `Val`, and so on."""
    return _splits_by_word().get(split.lower(), split)


def place_of(name: str) -> Place:
    """An archive is named without its suffix, and only once where it wraps a folder of that name."""
    parts = [ARCHIVE_SUFFIX.sub("", part) for part in name.split("/") if part]
    wrappers = {index for index, part in enumerate(name.split("/")[:-1]) if ARCHIVE_SUFFIX.search(part)}
    return tuple(part for index, part in enumerate(parts) if index not in wrappers or parts[index + 1] != part)


def is_named(name: str, split: str) -> bool:
    """Whether any part of a file's name stands for this split."""
    return any(split in (part, _parse(part).split) for part in place_of(name))


def without_split(name: str) -> str:
    return _parse(name).rest if _parse(name).split else name


def by_column(source: object, stated: Sequence[Any], wanted: str | None) -> tuple[str | None, Sequence[int]]:
    """The split and its rows, where a column names splits."""
    names = [usual_name(str(each)) for each in stated]
    if wanted == ALL or {"train", "validation", "test"}.isdisjoint(names):
        return None, range(len(names))
    split = pick_split(source, set(names), wanted)
    return split, [row for row, name in enumerate(names) if name == split]


def pick_split(source: object, available: Collection[str], wanted: str | None) -> str:
    asked = wanted or (next(iter(available)) if len(available) == 1 else "train")
    for split in (*(each for each in available if each == asked), *available):
        if usual_name(split).lower() == usual_name(asked).lower():
            return split
    raise ValueError(f"{source} has no split {asked!r}; choose one of {', '.join(sorted(available))} with split")


def choose_places(source: object, counts: Mapping[Place, int], wanted: str | None, may_be_classes: bool) -> Chosen:
    """`counts` has the number of files at each place."""
    places = set(counts)
    found = _splits_within(places, 0)
    outside = places - found.keys()
    if may_be_classes and {name.split for name, _ in found.values()} == {"train"}:
        # A lone `train` among its likes is the vehicle.
        peers = {place for place in outside if len(place) in set(map(len, found))}
        is_most = 2 * sum(counts[place] for place in found) > sum(counts.values())
        if peers and (len(peers) == 1 or is_most) and wanted is None:
            raise ValueError(
                f"in {source}, train may be a split, or a class beside {'/'.join(min(peers))}; "
                f"set split to train or {ALL}"
            )
        if peers and usual_name(wanted or "") != "train":
            found, outside = {}, places

    splits: dict[str, dict[Place, Place]] = defaultdict(dict)
    for place, (name, depth) in found.items():
        splits[str(name.split)][place] = (*place[:depth], *filter(None, [name.rest]), *place[depth + 1 :])
    rest = {place: place for place in outside}
    if wanted == ALL and not any(ALL in place for place in places):
        return Chosen(ALL, rest | {key: value for each in splits.values() for key, value in each.items()})
    if splits and rest and "train" not in splits:
        splits["train"] = rest
    if wanted and usual_name(wanted) not in splits:  # any folder or table can be asked for by its name
        named = {place: tuple(part for part in place if part != wanted) for place in places if wanted in place}
        if named:
            return Chosen(wanted, named)
    if not splits:
        return Chosen(None, rest)
    split = pick_split(source, splits, wanted)
    return Chosen(split, splits[split])


def _splits_within(places: Collection[Place], depth: int) -> dict[Place, tuple[_Name, int]]:
    """The outermost name decides, so that `test/train` holds test pictures of trains."""
    siblings = defaultdict(list)
    for place in places:
        if len(place) > depth:
            siblings[place[depth]].append(place)
    named = _split_names(siblings)
    found: dict[Place, tuple[_Name, int]] = {}
    for name, members in siblings.items():
        inner = _splits_within(members, depth + 1)
        only_wraps = len(siblings) == 1 and len({each.split for each, _ in inner.values()}) > 1
        found |= dict.fromkeys(members, (named[name], depth)) if name in named and not only_wraps else inner
    return found


def _split_names(siblings: Collection[str]) -> dict[str, _Name]:
    """Names such as `test_tube` count only where their siblings show that this level is one of splits."""
    named = {name: parsed for name in siblings if (parsed := _parse(name)).split}
    splits_by_rest = defaultdict(set)
    for each in named.values():
        splits_by_rest[each.rest].add(each.split)
    if len(named) < len(siblings) and all(len(splits) == 1 for splits in splits_by_rest.values()):
        named = {name: each for name, each in named.items() if not each.rest}
    plain = splits_by_rest[""]
    # `train_masks` beside `train` is not more of it.
    apart = [name for name, each in named.items() if each.rest and each.split in plain]
    apart += [name for name in siblings if named and name.lower() in _HELD_APART]
    return named | {name: _Name(_SHARD.sub(r"\1", name), "") for name in apart}


def _parse(name: str) -> _Name:
    stem = _SHARD.sub(r"\1", name)
    words = [word for word in _WORD.findall(stem) if word.lower() not in FILLER_WORDS]
    splits = {_splits_by_word().get(word.lower()) for word in words} - {None}
    if len(splits) != 1:
        return _Name(stem if stem != name and words else None, "")  # the Hub names any split's shards so
    return _Name(splits.pop(), "_".join(word for word in words if word.lower() not in _splits_by_word()))
