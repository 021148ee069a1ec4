"""A conditional model's classes: the names and numbers that people use, and the rows of its embedding."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddim_ext import checks

# diffusers keeps a key of a network's config that starts with an underscore, and ignores it.
CLASSES_KEY = "_classes"
_WHOLE_NUMBER = re.compile(r"(\d+)(?:[.,]0+)?")  # a spreadsheet may write 3 as 3.0
_SAVED = ("numbers", "names", "null_row")
_NAMES_SHOWN = 12


class Label(NamedTuple):
    """A class as a data set gives it."""

    name: str
    number: int | None

    @property
    def is_numeral(self) -> bool:
        return self.name.isdecimal()


def label_of(value: Any, where: str, names: Sequence[str] | None = None) -> Label:
    """From a cell or a folder's name. `names` are those of a column of class numbers."""
    label = _parsed(int(value) if isinstance(value, bool) else value) if isinstance(value, str | int | float) else None
    if label is None or (names is not None and (label.number is None or label.number >= len(names))):
        raise ValueError(f"{where} holds {str(value)[:40]!r}, where a class needs a name or a whole number from 0 up")
    return label if names is None or label.number is None else Label(_normal(names[label.number]), label.number)


@lru_cache(4096)
def _parsed(value: str | float) -> Label | None:
    text = _normal(str(value))
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return Label(str(int(whole[1])), int(whole[1]))
    return Label(text, None) if text and isinstance(value, str) else None


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def listed(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)


@dataclass(frozen=True)
class Classes:
    """Each row's number and name. A model that was saved without them numbers its rows from 0."""

    numbers: Sequence[int]
    names: Sequence[str] | None = None
    null_row: int | None = None
    """The row that stands for no class, which guidance needs."""

    @classmethod
    def of_model(cls, config: Any) -> Classes | None:
        count, saved = getattr(config, "num_class_embeds", None), getattr(config, CLASSES_KEY, None)
        if not count or saved is None:
            return cls(range(count)) if count else None
        numbers, names, null_row = (saved.get(key) if isinstance(saved, dict) else None for key in _SAVED)
        for values, kind in ((numbers, int), (names, str)):
            if (
                not isinstance(values, list)
                or {*map(type, values)} != {kind}
                or not len(numbers or ()) == len(values) <= count
            ):
                raise ValueError(f"{CLASSES_KEY} in the model's config must hold a number and a name for each class")
        if null_row is not None:
            checks.whole_number(f"null_row in the model's {CLASSES_KEY}", null_row, 0, count - 1)
        return cls(numbers or (), names, null_row)

    @classmethod
    def of_data(cls, labels: Iterable[Label]) -> Classes:
        """The classes that occur. They keep any numbers that the data gives them."""
        found = set(labels)
        if all(label.is_numeral for label in found):
            pairs = {(int(label.name), label.name) for label in found}
        elif all(label.number is not None for label in found):
            pairs = {(label.number or 0, label.name) for label in found}
        else:
            pairs = set(enumerate(sorted({label.name for label in found})))
        numbers, names = zip(*sorted(pairs), strict=True)
        return cls(numbers, names)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def config(self) -> dict[str, Any]:
        """What a network's config records of them."""
        if self.names is None:
            return {}
        return {CLASSES_KEY: dict(zip(_SAVED, ([*self.numbers], [*self.names], self.null_row), strict=True))}

    def with_null(self, label: int | str | None) -> Classes:
        """These classes, where the one given stands for none."""
        return self if label is None else replace(self, null_row=self._rows[self.number_of(label)])

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {number: row for row, number in enumerate(self.numbers)}

    @cached_property
    def _numbers_by_name(self) -> dict[str, int]:
        named = [(_normal(name), number) for name, number in zip(self.names or (), self.numbers, strict=False)]
        return {name.casefold(): number for name, number in named} | dict(named)

    def _number_named(self, name: str) -> int | None:
        return self._numbers_by_name.get(name, self._numbers_by_name.get(name.casefold()))

    def __str__(self) -> str:
        if self.names is None:
            return f"from 0 to {len(self) - 1}"
        pairs = zip(self.numbers, self.names, strict=True)
        return listed([name if name == str(number) else f"{number} ({name})" for number, name in pairs])

    def names_of(self, numbers: Iterable[int]) -> list[str]:
        rows = sorted(self._rows[number] for number in set(numbers))
        return [str(row) if self.names is None else self.names[row] for row in rows]

    def number_of(self, label: int | str) -> int:
        """Text is a name, or failing that a number."""
        number = self._number_named(_normal(label)) if isinstance(label, str) else label
        if number is None and str(label).isdecimal():
            number = int(label)
        if number is None or number not in self._rows:
            raise ValueError(f"this model has no class {label!r}; its class labels are {self}")
        return number

    def rows_of(self, labels: Any) -> Tensor:
        """What the network takes, for one or more numbers or names."""
        if isinstance(labels, str) or (isinstance(labels, Sequence) and any(isinstance(each, str) for each in labels)):
            labels = [self.number_of(each) for each in ([labels] if isinstance(labels, str) else labels)]
        numbers = torch.atleast_1d(torch.as_tensor(labels))
        if numbers.is_floating_point() or numbers.ndim > 1:
            raise ValueError(f"class labels must be names or whole numbers: {self}")
        return torch.tensor([self._rows[self.number_of(number)] for number in numbers.tolist()])

    def in_turn(self, indices: Sequence[int]) -> list[int]:
        """The class of each image where none is asked for."""
        numbers = [number for row, number in enumerate(self.numbers) if row != self.null_row]
        return [numbers[index % len(numbers)] for index in indices]

    def match(self, labels: Sequence[Label], source: str) -> list[int]:
        """The model's number for each label of a data set: by name where both sides have names."""
        found = set(labels)
        if self.names is None and any(label.number is None for label in found):
            by_order = Classes.of_data(found)
            if len(by_order) != len(self):
                raise ValueError(
                    f"{source} has {len(by_order)} named classes, and the model has {len(self)} with no names, so "
                    "they cannot be matched; name each by its class's number"
                )
            return by_order.match(labels, source)
        numbers = {label: self._match(label) for label in found}
        if unknown := sorted(label.name for label, number in numbers.items() if number not in self._rows):
            raise ValueError(f"{source} has classes that the model lacks ({listed(unknown)}); the model's are {self}")
        return [numbers[label] for label in labels]

    def _match(self, label: Label) -> Any:
        if self.names is None:
            return label.number
        if label.number in self._rows and self.names[self._rows[label.number]] == label.name:
            return label.number  # ImageNet has two classes called crane
        if (number := self._number_named(label.name)) is not None:
            return number
        if label.is_numeral:
            return int(label.name)
        return label.number if all(name.isdecimal() for name in self.names) else None
