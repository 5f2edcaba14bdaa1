"""The base class of the columns whose values are integer codes: categorical, hashed and tag columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.columns.base import Column, Hints, Where
from dpoly.columns.text import distinct


@dataclass(frozen=True)
class Coded(Column):
    """A column whose stored value is a code from 0 to `size` - 1, `size` for an unknown value, or NaN if missing.

    Each code has a one-hot feature. A `pooled` column has one more feature, which all rare and unknown values
    share.
    """

    is_coded = True

    pooled: bool = False

    @property
    def size(self) -> int:
        """The number of known codes, not counting the code for unknown values."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        return self.size + self.pooled

    @property
    def has_many_values(self) -> bool:
        return self.pooled

    @property
    def most_words(self) -> int:
        """The most words of a value between which an exported ONNX graph normalises the white space."""
        return 4

    def names(self) -> list[str]:
        """The category that each one-hot feature represents, as text."""
        raise NotImplementedError

    def labels(self) -> list[str]:
        return [f"{self.name}={value}" for value in self.names()]

    def codes(self, texts: pa.Array) -> Any:
        """The code of each trimmed text: `size` for an unknown value, and NaN for a missing one."""
        raise NotImplementedError

    def read(self, array: pa.Array, where: Where) -> Any:
        texts, index = distinct(array, self.name)
        return self.codes(texts).astype(np.float32)[index, None]

    def recoding(self, wanted: Column) -> Any:
        """A look-up table from this column's codes to the values of the column `wanted`.

        It has `size` + 2 rows: one for each code, then one for an unknown value, and last one for a missing
        value.
        """
        raise NotImplementedError

    def converter(self, wanted: Column) -> Any:
        return _Recoding(self.recoding(wanted))

    def counts(self, values: Any) -> Any:
        """Counts the values as one sparse row (1, size + 2): each code, then unknown values, then missing values."""
        codes, counts = np.unique(
            np.nan_to_num(values, nan=self.size + 1).astype(np.int32), return_counts=True
        )
        return scipy.sparse.csr_array((counts, codes, [0, len(codes)]), (1, self.size + 2))

    def fitted(self, counts: Any, hints: Hints) -> Column:
        """The column that a model uses, with its categories chosen from the training rows' `counts`.

        `counts` is the result of the method `counts`, as a dense 1-D array.
        """
        raise NotImplementedError

    def levels(self, values: Any) -> Any:
        """The index of each row's one-hot feature, or `width` for a row that activates no feature."""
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
        """Adds ONNX nodes that map the text input `value` (an `export.text.Text`) to feature indices, as in
        `levels`.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class _Outline(Coded):
    """A coded column that keeps only its number of codes, and not its vocabulary. See `Column.outline`."""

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
    """A picklable converter that looks codes up in a table from `Coded.recoding`. NaN selects the last row."""

    table: Any

    def __call__(self, values: Any, where: Where) -> Any:
        return self.table[np.fmin(values[:, 0], len(self.table) - 1).astype(np.intp)]
