"""What a reader is asked for, and what it gives back."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.importing.locate import File
from dpoly.models.schema import Schema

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

    def without(self, *names: str) -> "Options":
        return replace(self, **{name: getattr(Options, name) for name in names})


@dataclass(frozen=True)
class Request:
    """With `like`, the rows get that schema's features. Without `labelled`, they need no target.

    With `keep_gaps`, missing features are let through, and `for_gaps` tells that a fit will know what to do with them.
    With `for_curves`, even a few dates count as dates. `doubts` are the subjects of earlier `Misjudged` errors.
    """

    files: list[File]
    options: Options
    like: Schema | None = None
    labelled: bool = True
    keep_gaps: bool = False
    for_gaps: bool = False
    for_curves: bool = False
    doubts: frozenset[str] = frozenset()
    cluster: Backend | None = None

    def inherited(self, name: str) -> Any:
        """An option, or else what it was for the files that `like` came from."""
        value = getattr(self.options, name)
        return self.like.reading.get(name) if self.like and value in (None, ()) else value


@dataclass(frozen=True)
class Rows:
    """Some rows. A missing number is NaN. `values` has y, weight, group and id, where there are such.

    `where(i)` tells the user where row i is. `unseen` counts, by column, values that have no feature, and
    `missing_text` the gaps among categories. `skipped` counts the rows that were left out for want of a target.
    """

    X: Any
    values: dict[str, Any]
    where: Callable[[int], str]
    unseen: Counter[str] = field(default_factory=Counter)
    gaps: bool = False  # whether X is known to have a NaN
    missing_text: Counter[str] = field(default_factory=Counter)
    skipped: int = 0
    warning: str | None = None


class Misjudged(DpolyError):
    """Later rows contradict what the first suggested about `subject`, so the import starts again and does not guess.

    If it did not guess, this is an error like any other.
    """

    def __init__(self, message: str, subject: str) -> None:
        super().__init__(message, subject)
        self.subject = subject

    def __str__(self) -> str:
        return self.args[0]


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
