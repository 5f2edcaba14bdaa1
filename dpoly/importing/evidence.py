"""What the files show of a column, in a form that adds up, so that no order of the files decides its kind."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from dpoly.encoding.dates import looks_like_date, only_order, possible_orders
from dpoly.encoding.encoder import is_numeric
from dpoly.encoding.numerals import has_stray_words, looks_numeric
from dpoly.encoding.vectors import entry_type, is_list, is_narrow, is_spark_vector

# A leading zero or a sixteenth digit would be lost in a number, so such digits are text.
_CODE = re.compile(r"0\d+|\d{16,}")
_EXAMPLES = 5  # So many different numerals, and so many words, are enough to tell stray words from text.


@dataclass
class Evidence:
    """`types` are the column's Arrow types, in typed files in which it is not all null. `counts` and the examples
    describe its cells in text files. `has_nulls` is false only where the files' statistics rule nulls out."""

    types: set[pa.DataType] = field(default_factory=set)
    categorical: bool = False
    has_nulls: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    numerals: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)

    @classmethod
    def of_cells(cls, cells: Counter[str]) -> "Evidence":
        """`cells` counts the texts that are no gaps."""
        numerals = set(filter(looks_numeric, cells))
        words = cells.keys() - numerals
        counts = Counter(
            cells=cells.total(),
            numerals=sum(map(cells.__getitem__, numerals)),
            different=len(cells),
            dates=sum(map(looks_like_date, cells)),
            **{
                f"{order} first": int(order == only_order(possible_orders(words)))
                for order in ("day", "month")
            },
            codes=any(map(_CODE.fullmatch, numerals)),
        )
        return cls(has_nulls=True, counts=counts, numerals=_examples(numerals), words=_examples(words))

    def __iadd__(self, other: "Evidence") -> "Evidence":
        self.types |= other.types
        self.categorical |= other.categorical
        self.has_nulls |= other.has_nulls
        self.counts.update(other.counts)
        self.numerals, self.words = (
            _examples(self.numerals | other.numerals),
            _examples(self.words | other.words),
        )
        return self

    @property
    def is_empty(self) -> bool:
        return not self.types and not self.counts["cells"]

    @property
    def is_integer(self) -> bool:
        return bool(self.types) and not self.counts["cells"] and all(map(pa.types.is_integer, self.types))

    @property
    def is_vector(self) -> bool:
        return any(entry_type(kind) is not None for kind in self.types)

    @property
    def is_float32_vector(self) -> bool:
        return self.is_vector and all(is_narrow(entry_type(kind)) for kind in self.types)

    @property
    def is_tags(self) -> bool:
        return not self.is_vector and any(map(is_list, self.types))

    @property
    def stored_per_row(self) -> float | None:
        """The entries that a Spark vector stores, on average."""
        spark = any(map(is_spark_vector, self.types))
        return self.counts["entries"] / max(self.counts["rows"], 1) if spark else None

    def is_text(self, label: bool) -> bool:
        """A `label`, which is a target or a group, must come back as it was written."""
        amounts = [kind for kind in self.types if is_numeric(kind) or pa.types.is_duration(kind)]
        if any(map(pa.types.is_boolean, amounts)) or self.categorical and not label:
            return True
        if len(amounts) < len(
            self.types
        ):  # Where some files have numbers, the others' text is parsed as those.
            return label or not amounts
        cells, numerals = self.counts["cells"], self.counts["numerals"]
        stray = len(self.numerals) == _EXAMPLES and has_stray_words(self.numerals | self.words)
        if label:
            return (numerals <= 0.9 * cells and cells > 0 or self.counts["codes"] > 0) and not stray
        return 2 * self.counts["dates"] > self.counts["different"] or 2 * numerals < cells and not stray


def date_order(columns: Sequence[Evidence]) -> str | None:
    """What comes first in dates such as 28/11/2024, if these columns show one order."""
    return only_order(
        {order for order in ("day", "month") if any(each.counts[f"{order} first"] for each in columns)}
    )


def _examples(values: set[str]) -> set[str]:
    return set(itertools.islice(values, _EXAMPLES))
