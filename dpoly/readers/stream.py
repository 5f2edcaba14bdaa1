"""What a reader is asked for, and what it gives back."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from dpoly.columns.base import Hints
from dpoly.engine.protocol import Backend
from dpoly.models.schema import Schema
from dpoly.readers.locate import File

PART_BYTES = 4 << 20  # One thread parses this many bytes of a file at a time.


@dataclass(frozen=True)
class Options:
    """The options of `dpoly import`. None, or nothing, leaves the choice to the reader."""

    format: str | None = None
    features: tuple[str, ...] = ()
    target: tuple[str, ...] = ()
    weight: str | None = None
    exposure: str | None = None
    group: str | None = None
    id: str | None = None
    drop: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    date: tuple[str, ...] = ()
    date_order: str | None = None
    skip_missing_target: bool | None = None
    sheet: tuple[str, ...] = ()
    header: bool | None = None
    skip_lines: int | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: tuple[str, ...] = ()
    impute: bool | None = None
    max_categories: int | None = None
    min_count: int | None = None
    tags: tuple[str, ...] = ()
    tag_separator: str | None = None
    hash: tuple[str, ...] = ()
    hash_buckets: int | None = None
    letter_case: str | None = None
    index_base: int | None = None
    width: int | None = None
    image_size: tuple[int, int] | None = None
    image_features: str | None = None

    def given(self) -> dict[str, Any]:
        """The options that are set, by name."""
        return {name: value for name, value in asdict(self).items() if value not in (None, ())}

    def without(self, *names: str) -> "Options":
        return replace(self, **{name: getattr(Options, name) for name in names})


@dataclass(frozen=True)
class Request:
    """With `like`, the rows get that schema's kinds of column, and `for_model` also its vocabularies.

    Without `labelled`, they need no target. `doubts` are the subjects of earlier `Misjudged` errors.
    """

    files: list[File]
    options: Options
    like: Schema | None = None
    labelled: bool = True
    for_model: bool = False
    doubts: frozenset[str] = frozenset()
    cluster: Backend | None = None
    extends: bool = False  # Whether named columns that `like` has never met are features too.

    def inherited(self, name: str) -> Any:
        """An option, or else what it was for the files that `like` came from."""
        value = getattr(self.options, name)
        return self.like.reading.get(name) if self.like and value in (None, ()) else value

    @property
    def header(self) -> bool | None:
        """Whether the first row has names. None expects them, and refuses a row that looks like data."""
        return self.inherited("header") and self.options.header

    def hints(self) -> Hints:
        """What the options say of every column."""
        given = {name: getattr(self.options, name) for name in ("decimal", "date_order", "max_categories")}
        missing, case = tuple(self.inherited("missing") or ()) or None, self.inherited("letter_case")
        return Hints(missing=missing, letter_case=case, separator=self.options.tag_separator, **given)


@dataclass(frozen=True)
class Rows:
    """Some rows. X has the values of the features, and `values` has y, weight, group and id, where there are such.

    `where(i)` tells the user where row i is. `unseen` counts the indices that a model lacks, and `skipped` the rows
    that were left out for want of a target.
    """

    X: Any
    values: dict[str, Any]
    where: Callable[[int], str]
    unseen: Counter[str] = field(default_factory=Counter)
    skipped: int = 0
    warning: str | None = None


@dataclass(frozen=True)
class Section:
    """Rows that one process reads in order. It can be pickled. `rows` is None where only reading tells.

    `parts` takes the stream's schema, which may be large and so travels apart. Each part may run on any thread.
    """

    parts: Callable[[Schema], Iterator[Callable[[], Rows]]]
    rows: int | None
    nbytes: int

    @classmethod
    def of_one_part(cls, part: Callable[[], Rows], rows: int, nbytes: int) -> "Section":
        return cls(partial(_only, part), rows, nbytes)


def _only(part: Callable[[], Rows], schema: Schema) -> Iterator[Callable[[], Rows]]:
    yield part


@dataclass(frozen=True)
class Stream:
    """`exact` tells that X has the file's own type, to be kept.

    Sparse rows of a schema of width 0 have the file's indices, and the last of them settles the width.
    """

    schema: Schema
    sections: list[Section]
    exact: bool = True
