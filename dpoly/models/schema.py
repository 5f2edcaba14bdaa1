"""How a user's columns become features. It travels from a store to the models trained on it."""

import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats

DATE_PARTS = ("trend", "month", "day", "weekday", "hour")
POOL = "(other)"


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
    """One feature, or one for each category, for each part of a date, or for each of a vector's `size` entries.

    With `fill`, a missing number becomes that, a missing date has those parts, and missing text is in no category.

    A column of many values is either `pooled`, with a last feature for all values that are not among its categories,
    or has no categories and is hashed into `buckets`. With a `separator`, each of its cells holds any number of tags.
    Vectors that are mostly zeros are `sparse`.
    """

    name: str
    categories: tuple[str, ...] | None = None
    fill: float | tuple[float, ...] | None = None
    date: bool = False
    pooled: bool = False
    buckets: int | None = None
    separator: str | None = None
    size: int | None = None
    sparse: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return _fields(self)

    @property
    def width(self) -> int:
        if self.categories is None:
            return len(DATE_PARTS) if self.date else self.size or 1
        return self.buckets or len(self.categories) + self.pooled

    @property
    def is_number(self) -> bool:
        return self.categories is None and not self.date and not self.size

    @property
    def has_many_values(self) -> bool:
        return self.pooled or self.buckets is not None

    @property
    def kind(self) -> str:
        """Columns of one kind can be matched to each other."""
        if self.categories is None:
            return "dates" if self.date else f"vectors of {self.size}" if self.size else "numbers"
        return ("tags" if self.separator else "categories") + f" in {self.buckets} buckets" * bool(
            self.buckets
        )

    @cached_property
    def index(self) -> dict[str, int]:
        return dict(zip(self.categories or (), itertools.count()))

    def values(self) -> list[str]:
        """What each feature of a text column stands for."""
        if self.buckets:
            return [f"(bucket {i})" for i in range(self.buckets)]
        return [*(self.categories or ()), *[POOL] * self.pooled]

    def features(self, name: str) -> list[str]:
        if self.date:
            return [f"{name}.{part}" for part in DATE_PARTS]
        if self.size:
            return [f"{name}[{i}]" for i in range(self.size)]
        return [name] if self.categories is None else [f"{name}={value}" for value in self.values()]


def _fields(value: Any) -> dict[str, Any]:
    """Without the cached properties, which can be large."""
    return {each.name: getattr(value, each.name) for each in fields(value)}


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
        def column(keys: dict[str, Any]) -> Column:
            tuples: dict[str, Any] = {
                key: tuple(value) for key, value in keys.items() if isinstance(value, list)
            }
            return Column(**keys | tuples)

        columns = data["columns"] and tuple(map(column, data["columns"]))
        return cls(data["width"], columns, data["targets"] and tuple(data["targets"]), data["reading"])

    def to_json(self) -> dict[str, Any]:
        """The keys that format 1 lacks are written only where they are set."""

        def column(keys: dict[str, Any]) -> dict[str, Any]:
            return {
                key: value for key, value in keys.items() if value or key in ("name", "categories", "fill")
            }

        return _fields(self) | {"columns": self.columns and [column(_fields(each)) for each in self.columns]}

    def __getstate__(self) -> dict[str, Any]:
        return _fields(self)

    def outline(self) -> "Schema":
        """The same features without the large vocabularies, which is small enough to go with every task."""
        if not self.many_values:
            return self
        columns = (
            replace(c, categories=(), pooled=False, buckets=c.width) if c.has_many_values else c
            for c in self.columns or ()
        )
        return Schema(self.width, tuple(columns), self.targets, {"header": self.is_named})

    @property
    def format(self) -> int:
        """The lowest format of stores and models that holds it."""
        return (
            2 if self.many_values or any(column.date or column.size for column in self.columns or ()) else 1
        )

    @property
    def is_table(self) -> bool:
        """Whether the features come from columns, and from too few of them to be pixels or an embedding."""
        return 0 < self.input_count <= 256 and self.columns is not None and not self.has_vectors

    @property
    def input_count(self) -> int:
        """The number of columns, with a vector counted as its entries."""
        return sum(column.size or 1 for column in self.columns or ()) or self.width

    @property
    def has_vectors(self) -> bool:
        return any(column.size for column in self.columns or ())

    @property
    def is_encoded(self) -> bool:
        """Whether some column is not simply one feature."""
        return not all(column.is_number for column in self.columns or ())

    @property
    def many_values(self) -> int:
        """The features that come from columns of many values."""
        return sum(column.width for column in self.columns or () if column.has_many_values)

    @property
    def is_sparse(self) -> bool:
        """Whether the encoded features are kept as a sparse matrix."""
        return any(column.has_many_values or column.sparse for column in self.columns or ())

    @property
    def is_named(self) -> bool:
        return self.columns is not None and self.reading.get("header") is not False

    @property
    def has_exposure(self) -> bool:
        """Whether the targets are rates, which were read as counts beside a column of exposures."""
        return bool(self.reading.get("layout", {}).get("exposure"))

    @cached_property
    def names(self) -> list[str] | None:
        """The features' names, where the data had a header. A category's is `column=category`."""
        return self.labels() if self.is_named else None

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

    def inputs(self) -> list[tuple[int, int, str]]:
        """What gets a curve of its own: its first feature, its width, and "number", "category" or "tags"."""
        return [
            (start + part, 1, "number")
            if column.categories is None
            else (start, column.width, "tags" if column.separator else "category")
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
            return own if column.date or column.size else own[0] if column.is_number else 0.0

        columns = tuple(replace(column, fill=fill(start, column)) for start, column in self.placed())
        return replace(
            self, columns=columns, reading=self.reading if self.columns else {"header": False, **self.reading}
        )
