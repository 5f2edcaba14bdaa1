"""Columns whose cells are vectors of one length, such as embeddings. Each entry is a feature."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from dpoly.columns.base import Column, Hints, Where
from dpoly.columns.lists import as_lists, entry_type, flattened, is_spark_vector, vector_sizes
from dpoly.columns.number import blanked, numeric_markers
from dpoly.columns.profile import Profile, value_type
from dpoly.errors import DpolyError


@dataclass(frozen=True)
class Vector(Column):
    """A column of vectors with `size` entries each. If `sparse` is true, they are stored in a sparse matrix."""

    kind = "vector"
    is_plain = True

    size: int = 0
    sparse: bool = False

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        return any(entry_type(kind) is not None for kind in profile.types)

    @classmethod
    def of(cls, name: str, profile: Profile, hints: Hints) -> Self:
        if not profile.size:
            raise DpolyError(f"The column {name!r} holds no vector at all. Drop it.")
        return cls(name, size=profile.size, sparse=profile.is_sparse_vector).following(profile, hints)

    @property
    def slots(self) -> int:
        return self.size

    @property
    def is_sparse(self) -> bool:
        return self.sparse

    def labels(self) -> list[str]:
        return [f"{self.name}[{i}]" for i in range(self.size)]

    def __str__(self) -> str:
        return f"vector of {self.size:,} numbers"

    def read(self, array: pa.Array, where: Where) -> Any:
        """Parses the vectors into a matrix (rows, size), which is CSR for Spark vectors and otherwise dense.

        A missing vector gives a row of NaN. Lists of float32 or float16 give float32, and other lists
        float64.
        """
        if array.null_count == len(array) or value_type(array.type) is None:
            return np.full((len(array), self.size), np.nan, np.float32)
        if entry_type(array.type) is None:
            raise DpolyError(
                f"{where(0)}, column {self.name!r}: the model takes vectors of {self.size} numbers, and this column "
                f"has the type {array.type}. Save it as a list column, in Parquet."
            )
        spark = is_spark_vector(array.type)
        entries, counts = flattened(pc.struct_field(array, "values") if spark else array)
        sizes = vector_sizes(array) if spark else counts
        for row in np.flatnonzero((sizes != self.size) & (sizes > 0))[:1].tolist():
            raise DpolyError(
                f"{where(row)}, column {self.name!r}: this vector has {sizes[row]} entries, and others have "
                f"{self.size}. dpoly does not read ragged vectors. Pad or pool them to one length, or drop the column. "
                "If its entries are ids, read it as tags (--tags, or lists of str in a frame)."
            )
        values = entries.cast(pa.float32() if is_narrow(entries.type) else pa.float64(), safe=False)
        values = blanked(values.to_numpy(zero_copy_only=False), numeric_markers(self.missing))
        if spark:
            return _spark_rows(array, values, counts, sizes == 0, self, where)
        if sizes.all():
            return values.reshape(len(array), self.size)
        rows = np.full((len(array), self.size), np.nan, values.dtype)
        rows[sizes > 0] = values.reshape(-1, self.size)
        return rows

    def to_arrow(self, values: Any) -> pa.Array:
        return as_lists(values)


def is_narrow(entry: pa.DataType | None) -> bool:
    return entry in (pa.float32(), pa.float16())


def _spark_rows(array: pa.Array, values: Any, counts: Any, gaps: Any, column: Vector, where: Where) -> Any:
    """Builds a CSR matrix from Spark vectors. The rows in the mask `gaps` (missing vectors) are filled with NaN.

    `values` holds all stored entries, and `counts` their number in each row. A sparse Spark vector (type 0)
    lists the indices of its entries, and a dense one stores every entry in order.
    """
    given, given_counts = flattened(pc.struct_field(array, "indices"))
    sparse = pc.equal(pc.struct_field(array, "type"), 0).fill_null(False).to_numpy(zero_copy_only=False)
    rows = np.repeat(np.arange(len(array)), counts)
    indices = np.arange(len(values)) - (np.cumsum(counts) - counts)[rows]
    if not (wrong := np.flatnonzero(given_counts != counts * sparse)).size:
        indices[sparse[rows]] = given.fill_null(-1).to_numpy() if len(given) else []
        wrong = rows[(indices < 0) | (indices >= column.width)]
    for row in wrong[:1].tolist():
        raise DpolyError(
            f"{where(row)}, column {column.name!r}: the vector's indices do not fit its values or its size. Correct it."
        )
    rows = np.append(rows, np.repeat(np.flatnonzero(gaps), column.width))
    indices = np.append(indices, np.tile(np.arange(column.width), gaps.sum()))
    values = np.append(values, np.full(len(rows) - len(values), np.nan))
    return scipy.sparse.csr_array(
        (values, (rows.astype(np.int32), indices.astype(np.int32))), (len(array), column.width)
    )


def is_float32_vector(profile: Profile) -> bool:
    return bool(profile.size) and all(is_narrow(entry_type(kind)) for kind in profile.types)
