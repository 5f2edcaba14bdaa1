"""What the kinds of column share whose values are codes: categories, hashes, and tags of either."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.columns.base import Column, Hints, Where
from dpoly.columns.text import distinct


@dataclass(frozen=True)
class Coded(Column):
    """A value is a code below `size`, or `size` itself for one that the column does not know, or NaN for a gap.

    There is a feature for each code. A `pooled` column has one more, for the values that it does not know.
    """

    is_coded = True

    pooled: bool = False

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def width(self) -> int:
        return self.size + self.pooled

    @property
    def has_many_values(self) -> bool:
        return self.pooled

    @property
    def most_words(self) -> int:
        """A graph collapses the white space between up to this many words of a value."""
        return 4

    def names(self) -> list[str]:
        """What each feature stands for."""
        raise NotImplementedError

    def labels(self) -> list[str]:
        return [f"{self.name}={value}" for value in self.names()]

    def codes(self, texts: pa.Array) -> Any:
        """The value of each trimmed text."""
        raise NotImplementedError

    def read(self, array: pa.Array, where: Where) -> Any:
        texts, index = distinct(array, self.name)
        return self.codes(texts).astype(np.float32)[index, None]

    def recoding(self, wanted: Column) -> Any:
        """The values of `wanted` for each of this column's codes, then for an unknown value, and then for a gap."""
        raise NotImplementedError

    def converter(self, wanted: Column) -> Any:
        return _Recoding(self.recoding(wanted))

    def counts(self, values: Any) -> Any:
        """How often each code occurs, then an unknown value, and then a gap, as one sparse row."""
        codes, counts = np.unique(
            np.nan_to_num(values, nan=self.size + 1).astype(np.int32), return_counts=True
        )
        return scipy.sparse.csr_array((counts, codes, [0, len(codes)]), (1, self.size + 2))

    def fitted(self, counts: Any, hints: Hints) -> Column:
        """The column of a model whose training rows have these `counts`, as a dense array."""
        raise NotImplementedError

    def levels(self, values: Any) -> Any:
        """The number of each row's feature, or `width` if it has none."""
        return np.fmin(values[:, 0], self.width).astype(np.int32)

    def features(self, values: Any) -> Any:
        present = (levels := self.levels(values)) < self.width
        starts = np.append(0, np.cumsum(present)).astype(np.int32)
        arrays = np.ones(starts[-1], np.float32), levels[present], starts
        return scipy.sparse.csr_array(arrays, (len(values), self.width))

    def outline(self) -> Column:
        return _Outline(self.name, pooled=self.pooled, count=self.size, many=self.has_many_values)

    def onnx_input(self, graph: Any) -> str:
        return graph.input(self.name, object, 1)

    def onnx_features(self, graph: Any, value: Any) -> str:
        """From an `export.text.Text`, what `levels` gives."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Outline(Coded):
    kind = "outline"

    count: int = 0
    many: bool = False

    @property
    def size(self) -> int:
        return self.count

    @property
    def has_many_values(self) -> bool:
        return self.many


@dataclass(frozen=True, eq=False)
class _Recoding:
    table: Any

    def __call__(self, values: Any, where: Where) -> Any:
        return self.table[np.fmin(values[:, 0], len(self.table) - 1).astype(np.intp)]
