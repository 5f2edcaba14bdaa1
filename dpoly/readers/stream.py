"""The input of every reader (`Request`), and the form in which rows reach the importer (`Stream`).

A *stream* is a schema and a list of sections. A *section* is a run of rows that one process reads in order.
It yields *parts*: functions without arguments, each of which parses a few megabytes into `Rows` and may be
called on any thread.
"""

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
    """The options of `dpoly import`. A value of None or () means that the option was not given."""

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
        """A copy in which the named options are reset to their defaults."""
        return replace(self, **{name: getattr(Options, name) for name in names})


@dataclass(frozen=True)
class Request:
    """The files that a reader must read, and how to read them.

    - `like` is the schema of an earlier model or store. Columns then get the same kinds as in that schema.
    - `labelled` is false if the rows need no target, as for prediction.
    - `for_model` means that categories are also coded with the vocabularies of `like`.
    - `wrong_guesses` names the wrong guesses of earlier attempts at this import (the `subject` of each `Misjudged`
      error, such as a column's name). This attempt does not make those guesses again.
    - `cluster` is the backend whose workers may read the files, or None to read them in this process.
    """

    files: list[File]
    options: Options
    like: Schema | None = None
    labelled: bool = True
    for_model: bool = False
    wrong_guesses: frozenset[str] = frozenset()
    cluster: Backend | None = None
    # If true, named columns that the schema `like` does not mention become additional features.
    extends: bool = False

    def inherited(self, name: str) -> Any:
        """The value of the option `name`, or if it was not given, the value that is saved in the schema `like`."""
        value = getattr(self.options, name)
        return self.like.reading.get(name) if self.like and value in (None, ()) else value

    @property
    def header(self) -> bool | None:
        """Whether the file's first row holds column names.

        None means that names are expected, but that the file is refused if its first row looks like data.
        """
        return self.inherited("header") and self.options.header

    def hints(self) -> Hints:
        """The parsing options that apply to all columns, such as the decimal mark and missing-value markers."""
        given = {name: getattr(self.options, name) for name in ("decimal", "date_order", "max_categories")}
        missing, case = tuple(self.inherited("missing") or ()) or None, self.inherited("letter_case")
        return Hints(missing=missing, letter_case=case, separator=self.options.tag_separator, **given)


@dataclass(frozen=True)
class Rows:
    """A batch of parsed rows, ready to be written to a store.

    `X` is the dense or sparse matrix of the feature columns' values. `values` holds whichever of the arrays
    "y", "weight", "group" and "id" the data has. `where(i)` returns the location of row i for error messages.
    `unseen` counts the libsvm entries whose index is outside the model's features. `skipped` is the number of
    rows that were left out because their target is missing.
    """

    X: Any
    values: dict[str, Any]
    where: Callable[[int], str]
    unseen: Counter[str] = field(default_factory=Counter)
    skipped: int = 0
    warning: str | None = None


@dataclass(frozen=True)
class Section:
    """A run of consecutive rows that one process reads in order. It can be pickled and sent to a worker.

    `parts(schema)` yields functions that each parse one batch, and may be called on any thread. The stream's
    schema is an argument because it can be large, and so is sent to the workers separately. `rows` is the
    number of rows, or None if that is unknown until they are read. `nbytes` is the approximate size of the
    input.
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
    """All rows of an import: their schema, and the sections from which they are read.

    `exact` is true if the dtype of X comes from the file and should be kept in the store. It is false for
    parsed numbers, whose dtype the importer chooses.

    A schema of width 0 means that the number of features is not yet known, as for libsvm. The sparse rows
    then keep the file's own column indices, and the highest index determines the width at the end of the
    import.
    """

    schema: Schema
    sections: list[Section]
    exact: bool = True
