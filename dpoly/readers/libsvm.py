"""Reads libsvm and libFM text files as sparse rows.

Each line has a label or `label:weight`, and then `index:value` for each non-zero feature, in any order.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from dpoly.errors import DpolyError, Misjudged
from dpoly.models.schema import Schema
from dpoly.readers.opening import line_blocks, opened
from dpoly.readers.stream import PART_BYTES, Request, Rows, Section, Stream

# The subject of the `Misjudged` error that is raised at the first line with a weight. The import then starts
# again with this name in `Request.wrong_guesses`, and stores a weight for every row.
WEIGHTS = "weights"


@dataclass(frozen=True)
class _Reading:
    """The settings for parsing libsvm lines.

    `base` is the index of the first feature (0 or 1), or None if it is not yet known. `grouped` reads qid as
    the group, and `weighted` gives every row a weight. An index outside the schema's features is dropped and
    counted if `lenient` is true, and is an error otherwise.
    """

    base: int | None
    grouped: bool
    weighted: bool
    lenient: bool


class _Unreadable(Exception):
    """Raised when a batch has a malformed line. The argument describes the problem and its remedy, but not the line."""


def read(request: Request) -> Stream:
    like, base, options = request.like, request.inherited("index_base"), request.options
    if like is not None and not like.is_plain:
        raise DpolyError("The model takes text or dates, which a libsvm file cannot hold. Give it a table.")
    if base is None and (like or options.width):
        raise DpolyError("Do the file's indices start from 0 or from 1? Give --index-base.")
    if options.group and options.group.casefold() != "qid":
        raise DpolyError("A libsvm file's only groups are qid. Give --group qid, or none.")
    reading = _Reading(base, bool(options.group), WEIGHTS in request.wrong_guesses, like is not None)
    schema = Schema(options.width or 0, reading={"index_base": base})
    schema = Schema(like.width, reading=like.reading) if like else schema
    sections = [Section(partial(_parts, reading, file.url), None, file.size or 0) for file in request.files]
    return Stream(schema, sections, exact=False)


def _parts(reading: _Reading, file: str, schema: Schema) -> Iterator[Callable[[], Rows]]:
    with opened(file) as stream:
        line = 1
        for block in line_blocks(stream, PART_BYTES):
            lines = block.removeprefix(b"\xef\xbb\xbf").splitlines()
            yield partial(_rows, reading, schema.width, file, line, lines)
            line += len(lines)


def _rows(reading: _Reading, width: int, file: str, first: int, lines: list[bytes]) -> Rows:
    """Parses a block of lines, the first of which is line number `first`. `width` is 0 if it is not yet known."""
    lines = [line.partition(b"#")[0].strip() for line in lines]
    numbers, lines = [first + i for i, line in enumerate(lines) if line], list(filter(None, lines))
    try:
        X, values = _parse(lines, reading.grouped)
    except _Unreadable:
        place, problem = _first_unreadable(lines, reading.grouped)
        raise DpolyError(f"{file}, line {numbers[place]}, {problem}") from None
    if first == 1 and "weight" in values and _lacks_labels(X, values["y"], reading.lenient):
        raise DpolyError(
            f"{file}, line {numbers[0]}, seems to begin with index:value and to have no label. Put a label before "
            "each line; for `predict`, any will do."
        )
    if reading.weighted:
        values.setdefault("weight", np.ones(len(lines)))
    elif "weight" in values:
        raise Misjudged(f"{file} has weights.", WEIGHTS)

    base = reading.base or 0
    outside = (X.indices < base) | (X.indices >= (width + base if width else 2**31))
    if outside.any() and not reading.lenient:
        place = int(outside.argmax())
        raise DpolyError(
            f"{file}, line {numbers[X.indptr.searchsorted(place, 'right') - 1]}, has the index {X.indices[place]}, "
            "outside what --index-base and --width allow. Correct them."
        )
    if width:
        X.resize(X.shape[0], max(X.shape[1], width + base))
        X = X[:, base : width + base]
    return Rows(
        X, values, lambda row: f"{file}, line {numbers[row]}", +Counter({"indices": int(outside.sum())})
    )


def _lacks_labels(X: Any, labels: Any, for_a_model: bool) -> bool:
    """Whether the file seems to have no labels, so that its first index:value was misread as label:weight.

    That is suspected if every label is a non-negative integer below the lowest index on its line. Labels that
    are exactly the set {0, 1} are accepted as real, unless the file is read for an existing model
    (`for_a_model`).
    """
    filled = np.diff(X.indptr) > 0
    ascending = (
        (labels >= 0).all()
        and not (labels % 1).any()
        and (labels[filled] < X.indices[X.indptr[:-1][filled]]).all()
    )
    return bool(ascending) and (for_a_model or set(labels) != {0, 1})


def _first_unreadable(lines: list[bytes], grouped: bool) -> tuple[int, str]:
    """Finds the first malformed line by bisection. Returns its index and the description of its problem."""
    low, high, problem = 0, len(lines), ""
    while low < high:
        middle = (low + high + 1) // 2
        try:
            _parse(lines[low:middle], grouped)
            low = middle
        except _Unreadable as error:
            high, problem = middle - 1, error.args[0]
    return low, problem


def _parse(lines: list[bytes], grouped: bool) -> tuple[Any, dict[str, Any]]:
    """Parses lines into a CSR matrix, and a dict with "y" and perhaps "weight" and "group".

    The matrix's column indices are those in the file, without a shift for the index base.
    """
    try:
        words = pc.ascii_split_whitespace(pa.array(lines, pa.large_binary()).cast(pa.large_string()))
        labels, rest = pc.list_element(words, 0), pc.list_slice(words, 1)
        if pc.any(pc.match_substring(labels, ",")).as_py():
            raise _Unreadable(
                "has several labels, and dpoly does not read multi-label libsvm. Save X and a matrix y of 0 and 1 in "
                "an .npz or a zarr store, and train with --task multilabel."
            )
        pairs, rows = pc.split_pattern(pc.list_flatten(rest), ":"), pc.list_parent_indices(rest).to_numpy()
        lengths = pc.list_value_length(pairs).to_numpy()
        if (lengths == 3).any():
            raise _Unreadable(
                "has field:index:value, and dpoly does not read libffm. Write index:value, with indices that no two "
                "fields share, or give a table with a column for each field."
            )
        if (lengths != 2).any():
            raise ValueError("a word is no pair")
        keys, entries = pc.list_element(pairs, 0), _floats(pc.list_element(pairs, 1))
        query = pc.equal(keys, "qid").to_numpy(zero_copy_only=False)
        indices = keys.filter(~query).cast(pa.int32()).to_numpy()
        X = scipy.sparse.csr_array(
            (entries[~query], (rows[~query].astype(np.int32), indices)),
            (len(lines), int(indices.max(initial=0)) + 1),
        )
        values = _targets(labels)
        if grouped:
            values["group"] = pc.list_element(pairs.filter(query), 1).cast(pa.int64()).to_numpy()
    except (pa.ArrowInvalid, ValueError) as error:
        raise _Unreadable(f"is not a label and then index:value ({error}). Mend it.") from error
    if X.nnz < len(indices):
        raise _Unreadable("has an index twice. Give each once.")
    if grouped and not np.array_equal(rows[query], np.arange(len(lines))):
        raise _Unreadable("has no qid, or several. --group qid needs one on every line.")
    return X, values


def _targets(labels: pa.Array) -> dict[str, Any]:
    """Parses labels into "y", and also "weight" if any has the form label:weight. The default weight is 1."""
    if not pc.any(weighted := pc.match_substring(labels, ":")).as_py():
        return {"y": _floats(labels)}
    with_one = pc.replace_substring_regex(labels, "^(.+)$", r"\1:1")
    pairs = pc.split_pattern(pc.if_else(weighted, labels, with_one), ":", max_splits=1)
    return {"y": _floats(pc.list_element(pairs, 0)), "weight": _floats(pc.list_element(pairs, 1))}


def _floats(texts: pa.Array) -> Any:
    return pc.ascii_ltrim(texts, "+").cast(pa.float64()).to_numpy()
