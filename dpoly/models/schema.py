"""How a user's columns become features. It travels from a store to the models trained on it."""

import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


def name_key(name: str) -> str:
    """Names match whatever their case, their padding, and the way their accents are coded."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


@dataclass(frozen=True)
class Column:
    """One feature, or one for each category. With `fill`, a missing number becomes that, and
    missing text is in no category."""

    name: str
    categories: tuple[str, ...] | None = None
    fill: float | None = None

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)

    def features(self, name: str) -> list[str]:
        return [name] if self.categories is None else [f"{name}={category}" for category in self.categories]


@dataclass(frozen=True)
class Schema:
    """`columns` is None where features have no names. `reading` holds how the files were read."""

    width: int
    columns: tuple[Column, ...] | None = None
    targets: tuple[str, ...] | None = None
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Schema":
        columns = data["columns"] and tuple(
            Column(c["name"], None if c["categories"] is None else tuple(c["categories"]), c["fill"])
            for c in data["columns"]
        )
        return cls(data["width"], columns, data["targets"] and tuple(data["targets"]), data["reading"])

    @cached_property
    def names(self) -> list[str] | None:
        """The features' names, where the data had a header. A category's is `column=category`."""
        return None if self.columns is None or self.reading.get("header") is False else self.labels()

    def labels(self) -> list[str]:
        """The names, or x0, x1, ... where there are none."""
        if self.columns is None:
            return [f"x{i}" for i in range(self.width)]
        return [name for column in self.columns for name in column.features(column.name)]
