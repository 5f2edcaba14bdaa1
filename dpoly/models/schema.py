"""How a user's columns become features. It travels from a store to the models trained on it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Column:
    """One feature, or one for each category. `fill` stands in for a missing number."""

    name: str
    categories: tuple[str, ...] | None = None
    fill: float | None = None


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
        """The features' names. A category's is `column=category`."""
        if self.columns is None:
            return None
        return [
            name
            for column in self.columns
            for name in (
                [column.name]
                if column.categories is None
                else (f"{column.name}={c}" for c in column.categories)
            )
        ]

    def labels(self) -> list[str]:
        """The names, or x0, x1, ... where there are none."""
        return self.names or [f"x{i}" for i in range(self.width)]
