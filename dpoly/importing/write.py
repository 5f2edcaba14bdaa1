"""Writing a stream of rows to a store, and perhaps a share of them to a test store."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.data.blocks import loses_digits, present_sums
from dpoly.data.drafts import Appender, Draft, create_store
from dpoly.data.rounded import round_features
from dpoly.encoding.vocabulary import MAX_WIDTH
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.files import Location
from dpoly.geco.plan import FLOAT64_CELLS
from dpoly.geco.steps.precision import harmed_columns
from dpoly.importing.holdout import Dealer
from dpoly.importing.stream import Rows, Stream
from dpoly.models.schema import Schema

_ROLE = {"y": "target", "weight": "weight", "group": "group"}


@dataclass(frozen=True)
class Target:
    """Where the rows go, and how. `dtype` None keeps a file's own type, and for text picks one."""

    store: Location
    test: Location | None = None
    test_fraction: float = 0.2
    seed: int = 0
    impute: bool = False
    keep_gaps: bool = False
    dtype: str | None = None
    overwrite: bool = False
    threads: int | None = None
    no_target: bool = False  # If true, a target that the files have is left out.


def write_stream(stream: Stream, target: Target, progress: Callable[[int], None]) -> dict[str, Any]:
    """Returns a summary. `progress` is told how many rows have been read."""
    schema = stream.schema
    fillable = np.full(schema.width, True) if target.impute or target.keep_gaps else ~np.isnan(schema.fills)
    parts = LocalBackend(target.threads).map(partial(_checked, schema, fillable), zip(stream.parts))
    counts = _Counts(schema)
    rounded = target.dtype == "int8"
    parts = map(partial(_roundable, schema, target.impute), parts) if rounded else parts
    dtype, parts = _choose_dtype(counts.through(parts), stream.exact, None if rounded else target.dtype)
    dealer, sums = Dealer(target.test_fraction, target.seed), np.zeros((2, schema.width))
    with ExitStack() as stack:
        locations = filter(None, (target.store, target.test))
        sinks = [Sink(stack.enter_context(create_store(each, target.overwrite)), dtype) for each in locations]
        for rows in parts:
            if target.no_target:
                rows.values.pop("y", None)
            training: Any = slice(None)
            if target.test:
                training = ~dealer.is_test(rows.X.shape[0], rows.values.get("group"))
                sinks[1].add(rows, ~training)
            sinks[0].add(rows, training)
            if target.impute:
                sums += present_sums(rows.X[training])
            progress(sum(sink.rows for sink in sinks))
        if not all(sink.rows for sink in sinks):
            raise DpolyError(
                "One side of the split has no rows: there are too few rows or groups. Change --test-fraction."
            )
        schema = _settled(schema, sinks)
        if target.impute:
            schema = schema.filled(sums[0] / np.maximum(sums[1], 1))
        elif schema.columns and counts.missing_text:  # Later rows may have gaps where these have.
            columns = (replace(c, fill=0.0) if c.name in counts.missing_text else c for c in schema.columns)
            schema = replace(schema, columns=tuple(columns))
        for sink in sinks:
            sink.finish(schema, shift=0 if stream.schema.width else schema.reading["index_base"])
        damages = [round_features(sink.draft) for sink in sinks] if rounded else [None]
    if damages[0] and (harmed := harmed_columns(damages[0], schema)):
        warnings.warn(f"{harmed} Import without --dtype int8 to keep their values.", stacklevel=1)
    return {
        "rows": sinks[0].rows,
        "test_rows": sinks[1].rows if target.test else None,
        "features": schema.width,
        "one_hot": {c.name: c.width for c in schema.columns or () if c.categories is not None} or None,
        "dates": [c.name for c in schema.columns or () if c.date] or None,
        "imputed_values": counts.gaps(among=~np.isnan(schema.fills)).total() or None,
        "gaps": dict(counts.gaps(among=np.isnan(schema.fills)) + counts.kept_text(target.impute)) or None,
        "unseen_values": dict(counts.unseen) or None,
        "skipped_rows": counts.skipped or None,
    }


class _Counts:
    """What the summary tells of the rows that have passed."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._nans = schema, np.zeros(schema.width, int)
        self.unseen, self.missing_text, self.skipped = Counter[str](), Counter[str](), 0

    def through(self, parts: Iterator[Rows]) -> Iterator[Rows]:
        """The parts that have rows."""
        for rows in parts:
            self.unseen += rows.unseen
            self.missing_text += rows.missing_text
            self.skipped += rows.skipped
            self._nans += rows.X.shape[0] - present_sums(rows.X)[1].astype(int) if rows.gaps else 0
            if rows.X.shape[0]:
                yield rows

    def gaps(self, among: Any) -> Counter[str]:
        """The missing numbers and dates by column, among the features where the mask is true."""
        placed = self._schema.placed() if self._nans.any() else ()
        return +Counter({c.name: int(self._nans[start] * among[start]) for start, c in placed if c.width})

    def kept_text(self, impute: bool) -> Counter[str]:
        """The missing text in columns that had no fill."""
        names = {c.name for c in self._schema.columns or () if c.fill is None and not impute}
        return Counter({name: count for name, count in self.missing_text.items() if name in names})


class Sink:
    """One store in the making."""

    def __init__(self, draft: Draft, dtype: np.dtype[Any]) -> None:
        self.draft, self._dtype = draft, dtype
        self._arrays: dict[str, Appender] = {}
        self._kinds: dict[str, bool] = {}
        self._fractional: set[str] = set()
        self.rows, self._stored, self.has_gaps = 0, 0, False
        self.lowest, self.highest = 1, -1  # These are the lowest and the highest sparse index seen so far.

    def add(self, rows: Rows, chosen: Any) -> None:
        X = self._cast(rows, rows.X if isinstance(chosen, slice) else rows.X[chosen])
        if scipy.sparse.issparse(X):
            self._append("X/indptr", X.indptr[bool(self._arrays) :].astype(np.int64) + self._stored)
            self._append("X/data", X.data)
            self._append("X/indices", X.indices.astype(np.int32))
            self._stored += X.nnz
            self.lowest, self.highest = (
                X.indices.min(initial=self.lowest),
                X.indices.max(initial=self.highest),
            )
        else:
            self._append("X", X)
        self.has_gaps |= rows.gaps
        for name, values in rows.values.items():
            values, text = values[chosen], values.dtype.kind in "UO"
            if self._kinds.setdefault(name, text) != text:
                raise DpolyError(
                    f"{rows.where(0)}: the {name} is numbers in one file and text in another. Make them alike."
                )
            if values.dtype.kind in "iuf" and name in _ROLE and np.abs(values).max(initial=0) < 2**53:
                values = values.astype(np.float64)
            if values.dtype.kind == "f" and (values % 1).any() | (np.abs(values) >= 2**53).any():
                self._fractional.add(name)
            self._append(name, values)
        self.rows += X.shape[0]

    def finish(self, schema: Schema, shift: int) -> None:
        """What could be known only at the end: the means to fill in, the index base, whole labels."""
        for array in self._arrays.values():
            array.close()
        draft, fills = self.draft, schema.fills
        draft.schema = schema
        if self.has_gaps and not all(
            np.isnan(fills[start]) for start, _, kind in schema.inputs() if kind == "number"
        ):
            if "X" in self._arrays:
                draft.rewrite("X", lambda X: np.where(np.isnan(X), fills, X))
            else:
                draft.rewrite(
                    "X/data", lambda X, indices: np.where(np.isnan(X), fills[indices], X), "X/indices"
                )
        if "X/data" in self._arrays:
            draft.group["X"].attrs.update(encoding="csr", shape=[self.rows, schema.width])
            if shift:
                draft.rewrite("X/indices", lambda indices: indices - shift)
        for name in self._arrays.keys() & {"y", "group", "id"} - self._fractional:
            if draft.group[name].dtype.kind == "f":  # type: ignore[union-attr]
                draft.retype(name, np.int64)

    def _cast(self, rows: Rows, X: Any) -> Any:
        try:
            with np.errstate(over="raise"):
                return X.astype(
                    self._dtype, casting="same_kind" if self._dtype.kind == "f" else "safe", copy=False
                )
        except (FloatingPointError, TypeError):
            raise DpolyError(
                f"From {rows.where(0)} on, values do not fit {self._dtype}. Pass --dtype float64."
            ) from None

    def _append(self, name: str, values: Any) -> None:
        if name not in self._arrays:
            self._arrays[name] = Appender(
                self.draft, name, 2**20 if name in ("X/data", "X/indices") else None
            )
        self._arrays[name].append(values)


def _checked(schema: Schema, fillable: Any, part: Callable[[], Rows]) -> Rows:
    """Refuses infinity, and missing values that will not be filled in."""
    rows = part()
    X, sparse = rows.X, scipy.sparse.issparse(rows.X)
    if not np.isfinite(X.data if sparse else X).all():
        rows = replace(rows, gaps=True)
        if sparse:
            cells = X.tocoo()
            allowed = np.isnan(cells.data) & (fillable[cells.col] if schema.columns else False)
            bad = np.column_stack(cells.coords)[~np.isfinite(cells.data) & ~allowed]
        else:
            bad = np.argwhere(np.isinf(X) | np.isnan(X) & ~fillable)
        for row, column in bad[:1].tolist():
            name = repr(schema.column_of(column).name) if schema.columns else column
            problem = "infinite. Correct it" if np.isinf(X[row, column]) else "missing. Fill it in"
            other = (
                ""
                if sparse and not schema.columns or np.isinf(X[row, column])
                else ", or train with --curves or --impute"
            )
            raise DpolyError(f"{rows.where(row)}, column {name}: the value is {problem}{other}.")
    for name, values in rows.values.items():
        if name in _ROLE and values.dtype.kind not in ("biuf" if name == "weight" else "biufUO"):
            wanted = "real numbers" if name == "weight" else "real numbers or text"
            raise DpolyError(
                f"{rows.where(0)}: the {_ROLE[name]} has the type {values.dtype}. Convert it to {wanted}."
            )
        if name in _ROLE and values.dtype.kind in "if":
            wrong = ~np.isfinite(values) | (values < 0 if name == "weight" else False)
            for row, *which in np.argwhere(wrong)[:1].tolist():
                column = f", column {schema.targets[sum(which)]!r}" if name == "y" and schema.targets else ""
                state = "negative" if np.isfinite(values[row]).all() else "missing or infinite"
                skip = ", or pass --skip-missing-target" * bool(
                    name == "y" and schema.targets and np.isnan(values[row]).any()
                )
                raise DpolyError(
                    f"{rows.where(row)}{column}: the {_ROLE[name]} is {state}. Remove the row, or correct it{skip}."
                )
    return rows


def _roundable(schema: Schema, impute: bool, rows: Rows) -> Rows:
    if scipy.sparse.issparse(rows.X):
        raise DpolyError(
            "int8 is for dense features, and these are sparse, which is smaller. Leave --dtype out."
        )
    for row, column in (
        np.argwhere(np.isnan(rows.X) & np.isnan(schema.fills))[:1].tolist()
        if rows.gaps and not impute
        else ()
    ):
        raise DpolyError(
            f"{rows.where(row)}, column {schema.column_of(column).name!r}: the value is missing, and int8 cannot "
            "keep a gap. Pass --impute, or leave --dtype out."
        )
    return rows


def _choose_dtype(
    parts: Iterator[Rows], exact: bool, asked: str | None
) -> tuple[np.dtype[Any], Iterator[Rows]]:
    """Parsed numbers are stored as float32 where a fit would round them to that anyway."""
    head, cells = [], 0
    for rows in parts:
        head.append(rows)
        if (cells := cells + rows.X.size) > FLOAT64_CELLS:
            break
    if not head:
        raise DpolyError("The data has no rows.")
    dtype = asked or head[0].X.dtype
    if not asked and not exact and cells > FLOAT64_CELLS and not scipy.sparse.issparse(head[0].X):
        low = np.fmin.reduce([np.fmin.reduce(rows.X) for rows in head])
        high = np.fmax.reduce([np.fmax.reduce(rows.X) for rows in head])
        dtype = dtype if loses_digits(low, high)[(low < high) | (np.abs(low) > 2**24)].any() else "float32"
    return np.dtype(dtype), itertools.chain(head, parts)


def _settled(schema: Schema, sinks: list[Sink]) -> Schema:
    """Sparse indices start from 1, unless the files have a 0."""
    if schema.width:
        return schema
    base = schema.reading["index_base"]
    base = int(min(sink.lowest for sink in sinks)) if base is None else base
    width = int(max(sink.highest for sink in sinks)) + 1 - base
    if not 0 < width <= MAX_WIDTH:
        raise DpolyError(
            f"The indices give {max(width, 0):,} features, and dpoly takes from 1 to "
            f"{MAX_WIDTH:,}. Renumber them."
        )
    return replace(schema, width=width, reading={**schema.reading, "index_base": base})
