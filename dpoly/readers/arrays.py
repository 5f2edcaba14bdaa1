"""Reads NumPy's .npy and .npz files and IDX files (MNIST's format), a batch of rows at a time.

The feature matrix has one row for each example, and any axes after the first are flattened. The target is a
column of that matrix, another array in the same .npz, or a separate file with one value for each row.
"""

import math
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np

from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.readers.opening import opened, suffix
from dpoly.readers.roles import Header, Roles, assign
from dpoly.readers.stream import PART_BYTES, Request, Rows, Section, Stream
from dpoly.readers.table import where_row
from dpoly.sources.rows import labels

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ARRAYS = {"target": "y", "weight": "weight", "group": "group", "id": "id"}
Open = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class RawArray:
    """An array in a file, described without loading it. Its data begins `offset` bytes into the stream `open()`."""

    name: str
    open: Open
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def batches(self, step: int) -> Iterator[Any]:
        """Yields the array in batches of up to `step` rows, each with the shape (rows, width)."""
        rows = self.shape[0]
        with self.open() as stream:
            stream.read(self.offset)
            for start in range(0, rows, step):
                count = min(step, rows - start)
                if not self.fortran:
                    yield self._take(stream, count * self.width).reshape(count, self.width)
                    continue
                columns = []
                for column in range(self.width):
                    stream.seek(self.offset + (column * rows + start) * self.dtype.itemsize)
                    columns.append(self._take(stream, count))
                yield np.array(columns).reshape(*self.shape[:0:-1], count).T.reshape(count, self.width)

    def _take(self, stream: IO[bytes], count: int) -> Any:
        """Reads `count` values from the stream, and returns them in native byte order."""
        data = bytearray()
        while len(data) < count * self.dtype.itemsize:
            if not (more := stream.read(count * self.dtype.itemsize - len(data))):
                raise DpolyError(f"{self.name} is cut short: it should hold {self.shape}. Copy it again.")
            data += more
        return np.frombuffer(data, self.dtype).astype(self.dtype.newbyteorder("="), copy=False)


def read(request: Request) -> Stream:
    found = [
        _members(url) if suffix(url) == "npz" else {"": _array(url, partial(opened, url))}
        for url in (file.url for file in request.files)
    ]
    wide = any(array.width > 1 for each in found for array in each.values())
    single = ["" in each and (len(each[""].shape) == 1 or wide and each[""].width == 1) for each in found]
    vectors = [each[""] for each, one in zip(found, single, strict=True) if one]
    sets = [each for each, one in zip(found, single, strict=True) if not one]
    if vectors and len(vectors) != len(sets) or not sets:
        raise DpolyError(
            f"These files hold {len(sets)} matrices and {len(vectors)} lists of one value a row. Give a file of "
            "labels for each matrix, or none."
        )
    for arrays, vector in zip(sets, vectors, strict=False):
        arrays["y"] = vector
    plans = [_plan(arrays, request) for arrays in sets]
    matrix, header, roles, _ = plans[0]
    for other, _, other_roles, _ in plans:
        if len(other_roles.features) != len(roles.features):
            raise DpolyError(
                f"{matrix.name} has {matrix.width} columns and {other.name} has {other.width}. They must be equal."
            )
    reading = roles.layout(header)
    if len(features := request.options.features) == 1 and not roles.others["drop"]:
        reading["arrays"] = {"X": features[0]}
    types = _common_types(plans)
    sections = [
        Section(partial(_parts, matrix, roles, beside, types), matrix.shape[0], matrix.nbytes)
        for matrix, _, roles, beside in plans
    ]
    return Stream(Schema(len(roles.features), reading=reading), sections)


def _common_types(
    plans: list[tuple[RawArray, Header, Roles, dict[str, RawArray]]],
) -> dict[str, np.dtype[Any]]:
    """Maps the name of each numeric array ("X", "y", ...) to a dtype that holds its values from all files."""
    found = defaultdict(list)
    for matrix, _, _, beside in plans:
        for name, array in {"X": matrix, **beside}.items():
            found[name].append(array.dtype)
    return {
        name: np.result_type(*each) for name, each in found.items() if all(t.kind in "biuf" for t in each)
    }


def _plan(
    arrays: dict[str, RawArray], request: Request
) -> tuple[RawArray, Header, Roles, dict[str, RawArray]]:
    """Decides which of one file's `arrays` is the feature matrix, and which role each of the others has.

    Returns the matrix, a header for its columns, the roles of those columns, and the other arrays under the
    names "y", "weight", "group" and "id". An option such as --target may name an array or a column of the
    matrix.
    """
    options, beside = request.options, {}
    options = replace(
        options, drop=tuple(name for name in options.drop if arrays.pop(name.casefold(), None) is None)
    )
    for role, name in _ARRAYS.items():
        given = getattr(options, role)
        key = (given if isinstance(given, str) else ",".join(given or ()) or name).casefold()
        if key in arrays:
            beside[name], options = arrays.pop(key), options.without(role)
    matrices = [name for name, array in arrays.items() if len(array.shape) > 1]
    trained = request.like.reading.get("arrays", {}).get("X", "x") if request.like else "x"
    chosen = ",".join(options.features).casefold() or trained.casefold()
    if is_named := chosen in matrices:
        options = options.without("features")
    elif "x" not in matrices and len(matrices) != 1:
        raise DpolyError(
            f"Which array holds the features? The .npz has {', '.join(arrays) or 'none'}. Name it in --features."
        )
    matrix = arrays.pop(chosen if is_named else "x" if "x" in matrices else matrices[0])
    if len(arrays) == 1 and "y" not in beside and not options.target and request.labelled:
        beside["y"] = arrays.popitem()[1]
    if arrays and request.like is None:
        names = ", ".join(array.name for array in arrays.values())
        raise DpolyError(
            f"These arrays have no role: {names}. Give each one, as with --weight, or pass it to --drop."
        )
    if matrix.dtype.kind not in "biuf":
        raise DpolyError(
            f"{matrix.name} has the type {matrix.dtype}, and must hold real numbers. Save text as CSV."
        )
    for array in beside.values():
        if array.shape[0] != matrix.shape[0]:
            raise DpolyError(
                f"{matrix.name} has {matrix.shape[0]} rows and {array.name} has {array.shape[0]}. They must be equal."
            )
    if options.target and "y" in beside:
        raise DpolyError(f"Both {beside['y'].name} and --target give the target. Leave one out.")
    header = Header(matrix.name, matrix.width, None)
    roles = assign(header, replace(request, options=options, labelled=request.labelled and "y" not in beside))
    return matrix, header, roles, beside


def _parts(
    matrix: RawArray,
    roles: Roles,
    beside: dict[str, RawArray],
    types: dict[str, np.dtype[Any]],
    schema: Schema,
) -> Iterator[Callable[[], Rows]]:
    step = max(PART_BYTES * (16 if matrix.fortran else 1) // max(matrix.width * matrix.dtype.itemsize, 8), 1)

    def rows(start: int, X: Any, *others: Any) -> Rows:
        X = X.astype(types["X"], copy=False)
        values = {name: X[:, roles.others[role]] for role, name in _ARRAYS.items() if roles.others[role]}
        values |= {
            name: each.astype(types.get(name, each.dtype)) for name, each in zip(beside, others, strict=True)
        }
        values = {name: labels(array) if array.shape[1] == 1 else array for name, array in values.items()}
        X = X if len(roles.features) == matrix.width else X[:, roles.features]
        return Rows(X, values, partial(where_row, matrix.name, start))

    batches = zip(*(array.batches(step) for array in (matrix, *beside.values())), strict=True)
    return (partial(rows, i * step, *batch) for i, batch in enumerate(batches))


@contextmanager
def _member(file: str, name: str) -> Iterator[IO[bytes]]:
    with opened(file) as stream, zipfile.ZipFile(stream) as archive, archive.open(name) as inner:
        yield inner


def _members(file: str) -> dict[str, RawArray]:
    """The arrays of an .npz file by case-folded name, without its scalars."""
    with opened(file) as stream:
        names = [name for name in zipfile.ZipFile(stream).namelist() if name.endswith(".npy")]
    if "format.npy" in names:
        raise DpolyError(
            f"{file} is a SciPy sparse matrix. Write it with sklearn.datasets.dump_svmlight_file."
        )
    arrays = {
        name[:-4].casefold(): _array(f"{name[:-4]} in {file}", partial(_member, file, name)) for name in names
    }
    return {name: array for name, array in arrays.items() if array.shape}


def _array(name: str, open_file: Open) -> RawArray:
    """Reads the header of an .npy or IDX file, and returns a description of its array."""
    with open_file() as stream:
        magic = stream.read(4)
        if len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES and magic[3]:
            shape = tuple(int.from_bytes(stream.read(4)) for _ in range(magic[3]))
            return RawArray(name, open_file, 4 + 4 * len(shape), shape, np.dtype(_IDX_TYPES[magic[2]]))
        magic += stream.read(4)
        if not magic.startswith(np.lib.format.MAGIC_PREFIX):
            raise DpolyError(f"{name} is neither a NumPy nor an IDX file. Give its --format.")
        try:
            header = (
                np.lib.format.read_array_header_1_0 if magic[6] == 1 else np.lib.format.read_array_header_2_0
            )
            shape, fortran, dtype = header(stream)
        except (ValueError, IndexError) as error:
            raise DpolyError(f"{name} is damaged ({error}). Copy it again.") from error
        if dtype.hasobject or dtype.names:
            raise DpolyError(
                f"{name} holds Python objects or records. Save plain numbers or str, or use Parquet."
            )
        return RawArray(name, open_file, stream.tell(), shape, dtype, fortran and len(shape) > 1)
