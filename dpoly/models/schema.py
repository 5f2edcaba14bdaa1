"""How a user's columns become features. It travels from a store to the models trained on it."""

import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats

DATE_PARTS = ("trend", "month", "day", "weekday", "hour")


def name_key(name: str) -> str:
    """Names match whatever their case, their padding, and the way their accents are coded."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def match_names(wanted: Sequence[str], given: Sequence[str]) -> list[int | None]:
    """The place of each wanted name among the given ones. A name that is there exactly stands in for no other."""
    exact, asked = {name: i for i, name in enumerate(given)}, set(wanted)
    loose = {name_key(name): i for name, i in exact.items() if name not in asked}
    return [exact[name] if name in exact else loose.get(name_key(name)) for name in wanted]


@dataclass(frozen=True)
class Column:
    """One feature, one for each category, or one for each part of a date.

    With `fill`, a missing number becomes that, a missing date has those parts, and missing text is in no category.
    """

    name: str
    categories: tuple[str, ...] | None = None
    fill: float | tuple[float, ...] | None = None
    date: bool = False

    @property
    def width(self) -> int:
        return len(DATE_PARTS) if self.date else 1 if self.categories is None else len(self.categories)

    @property
    def is_number(self) -> bool:
        return self.categories is None and not self.date

    @property
    def kind(self) -> str:
        return "dates" if self.date else "numbers" if self.categories is None else "categories"

    def features(self, name: str) -> list[str]:
        if self.date:
            return [f"{name}.{part}" for part in DATE_PARTS]
        return [name] if self.categories is None else [f"{name}={category}" for category in self.categories]


@dataclass(frozen=True)
class Schema:
    """`columns` is None where features have no names. `reading` holds how the files were read."""

    width: int
    columns: tuple[Column, ...] | None = None
    targets: tuple[str, ...] | None = None
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, columns: tuple[Column, ...], targets: tuple[str, ...] | None, reading: dict[str, Any]
    ) -> "Schema":
        return cls(sum(column.width for column in columns), columns, targets, reading)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Schema":
        def column(fields: dict[str, Any]) -> Column:
            tuples: dict[str, Any] = {
                key: tuple(value) for key, value in fields.items() if isinstance(value, list)
            }
            return Column(**fields | tuples)

        columns = data["columns"] and tuple(map(column, data["columns"]))
        return cls(data["width"], columns, data["targets"] and tuple(data["targets"]), data["reading"])

    def to_json(self) -> dict[str, Any]:
        """The key `date` is written only where it is true, so that other schemas stay as format 1 has them."""
        data = asdict(self)
        for column in data["columns"] or ():
            if not column["date"]:
                del column["date"]
        return data

    @property
    def is_table(self) -> bool:
        """Whether the features come from columns, and from too few of them to be pixels or an embedding."""
        return 0 < len(self.columns or ()) <= 256

    @property
    def is_encoded(self) -> bool:
        """Whether some column is not simply one feature."""
        return not all(column.is_number for column in self.columns or ())

    @property
    def has_dates(self) -> bool:
        return any(column.date for column in self.columns or ())

    @property
    def has_exposure(self) -> bool:
        """Whether the targets are rates, which were read as counts beside a column of exposures."""
        return bool(self.reading.get("layout", {}).get("exposure"))

    @cached_property
    def names(self) -> list[str] | None:
        """The features' names, where the data had a header. A category's is `column=category`."""
        return None if self.columns is None or self.reading.get("header") is False else self.labels()

    def labels(self) -> list[str]:
        """The names, or x0, x1, ... where there are none."""
        if self.columns is None:
            return [f"x{i}" for i in range(self.width)]
        return [name for column in self.columns for name in column.features(column.name)]

    def placed(self) -> list[tuple[int, Column]]:
        """Each column with its first feature. Where there are no columns, each feature counts as one."""
        columns = self.columns or [Column(name) for name in self.labels()]
        return list(zip(itertools.accumulate((c.width for c in columns), initial=0), columns, strict=False))

    def column_of(self, feature: int) -> Column:
        return next(column for start, column in self.placed() if feature < start + column.width)

    def inputs(self) -> list[tuple[int, int, bool]]:
        """What gets a curve of its own: its first feature, its width, and whether it is categories."""
        return [
            (start + part, 1, False) if column.categories is None else (start, column.width, True)
            for start, column in self.placed()
            for part in range(column.width if column.categories is None else 1)
        ]

    @cached_property
    def fills(self) -> Floats:
        """What fills a gap in each feature, or NaN where nothing does."""
        fills = np.full(self.width, np.nan)
        for start, column in self.placed() if self.columns else ():
            if column.fill is not None:
                fills[start : start + column.width] = column.fill
        return fills

    def filled(self, means: Floats) -> "Schema":
        """The schema in which a missing number becomes its feature's mean, and missing text is in no category."""

        def fill(start: int, column: Column) -> Any:
            own = tuple(means[start : start + column.width].tolist())
            return own if column.date else own[0] if column.is_number else 0.0

        columns = tuple(replace(column, fill=fill(start, column)) for start, column in self.placed())
        return replace(
            self, columns=columns, reading=self.reading if self.columns else {"header": False, **self.reading}
        )
