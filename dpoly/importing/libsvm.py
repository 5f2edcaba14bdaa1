"""libsvm text: a label, and then index:value for each feature that is not 0. Rows stay sparse."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import scipy.sparse
from sklearn.datasets import load_svmlight_file

from dpoly.errors import DpolyError
from dpoly.importing.locate import line_blocks, opened
from dpoly.importing.stream import PART_BYTES, Request, Rows, Stream
from dpoly.models.schema import Schema


def read(request: Request) -> Stream:
    like, base, width = request.like, request.inherited("index_base"), request.options.width
    if like is not None and any(column.categories is not None for column in like.columns or ()):
        raise DpolyError("The model takes text columns, which a libsvm file cannot hold. Give it a table.")
    if base is None and (like or width):
        raise DpolyError("Do the file's indices start from 0 or from 1? Give --index-base.")
    schema = like or Schema(width or 0, reading={"index_base": base})

    def parts() -> Iterator[Callable[[], Rows]]:
        for file in request.files:
            with opened(file) as stream:
                line = 1
                for block in line_blocks(stream, PART_BYTES):
                    lines = block.removeprefix(b"\xef\xbb\xbf").splitlines()
                    yield partial(_rows, request, schema.width, base, file, line, lines)
                    line += len(lines)

    return Stream(schema, parts(), exact=False)


def _rows(request: Request, width: int, base: int | None, file: str, first: int, lines: list[bytes]) -> Rows:
    numbers = [first + i for i, line in enumerate(lines) if line.partition(b"#")[0].strip()]
    try:
        X, y, query = _parse(b"\n".join(lines))
    except (ValueError, OverflowError):
        for number in numbers:
            try:
                _parse(lines[number - first])
            except (ValueError, OverflowError) as error:
                raise DpolyError(
                    f"{file}, line {number}, is not a label and then index:value in rising order ({error}). Mend it."
                ) from error
        raise
    values = {"y": y}
    if request.options.group:
        if request.options.group.casefold() != "qid" or len(query) != len(y):
            raise DpolyError(
                f"A libsvm file's only groups are qid, on every line. {file} needs --group qid, or none."
            )
        values["group"] = query

    outside = (X.indices < (base or 0)) | (X.indices >= (width + (base or 0) if width else 2**31))
    if outside.any() and request.like is None:
        place = int(outside.argmax())
        raise DpolyError(
            f"{file}, line {numbers[X.indptr.searchsorted(place, 'right') - 1]}, has the index {X.indices[place]}, "
            "outside what --index-base and --width allow. Correct them."
        )
    if width:
        X.resize(X.shape[0], max(X.shape[1], width + (base or 0)))
        X = X[:, base or 0 : width + (base or 0)]
    return Rows(
        X, values, lambda row: f"{file}, line {numbers[row]}", +Counter({"indices": int(outside.sum())})
    )


def _parse(text: bytes) -> tuple[Any, Any, Any]:
    X, y, query = load_svmlight_file(io.BytesIO(text), zero_based=True, query_id=True)
    return scipy.sparse.csr_array(X), y, query
