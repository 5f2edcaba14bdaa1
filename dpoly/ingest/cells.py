"""Converts batches of a table's cells (Arrow arrays) to `Rows`: feature values, target, weight, group and id."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.columns.categorical import Categorical
from dpoly.columns.number import Number
from dpoly.columns.text import MISSING, among, distinct, matching
from dpoly.errors import DpolyError
from dpoly.ingest.catalog import Catalog
from dpoly.ingest.labels import BOOLEANS
from dpoly.models.schema import Schema
from dpoly.readers.stream import Request, Rows
from dpoly.readers.table import Cells, Slice
from dpoly.store.ids import id_type, stored_ids


@dataclass(frozen=True)
class RowPlan:
    """Which columns of a table to read, and how. It is sent with every task, so it holds no vocabularies.

    - `features`: the positions of the feature columns.
    - `others`: the positions of the columns of each other role, such as "target". `names` has their names.
    - `amounts`: the `Number` that parses each numeric non-feature column. The remaining ones are read as
      text.
    - `integers`: the Arrow type for each role whose column has an integer type, which is then preserved.
    - `floats`: the positions of the columns that the reader may parse directly as float64.
    """

    features: list[int]
    others: dict[str, list[int]]
    names: dict[int, str]
    amounts: dict[int, Number]
    integers: dict[str, pa.DataType]
    floats: list[int]
    ids_have_nulls: bool
    request: Request

    @classmethod
    def of(
        cls,
        catalog: Catalog,
        features: list[int],
        others: dict[str, list[int]],
        texts: set[str],
        columns: dict[int, Any],
        request: Request,
    ) -> "RowPlan":
        """Builds the plan. `texts` holds the roles, such as "target", whose columns are read as text."""
        profiles, hints = catalog.profiles, request.hints()
        if request.options.skip_missing_target and "target" not in others:
            raise DpolyError("--skip-missing-target needs a target, and these rows are read without one.")
        if "exposure" in others and ("target" not in others or "target" in texts):
            raise DpolyError("--exposure divides the target, so it needs a target of numbers.")
        amounts = {
            i: columns[i] if isinstance(columns[i], Number) else Number(catalog.header.name(i))
            for role in others.keys() - texts
            for i in others[role]
        }
        integers = {
            role: pa.uint64() if pa.uint64() in types else pa.int64()
            for role in ("target", "group")
            if len(others.get(role, ())) == 1
            and (types := profiles[others[role][0]].types)
            and all(map(pa.types.is_integer, types))
        }
        floats = [
            i
            for i, column in columns.items()
            if isinstance(column, Number)
            and column.decimal != ","
            and not any(i in others[role] for role in texts)
            and matching(profiles[i].common(hints.markers)[0], r"^[-+.\deE]+$").all()
        ]
        names = {i: catalog.header.name(i) for places in others.values() for i in places}
        has_nulls = any(profiles[i].has_nulls for i in others.get("id", ()))
        bare = Request(
            [], replace(request.options, missing=hints.missing or (), letter_case=hints.letter_case)
        )
        return cls(features, others, names, amounts, integers, floats, has_nulls, bare)

    def parts(self, rows: Slice, schema: Schema) -> Iterator[Callable[[], Rows]]:
        rest = sorted({*self.features, *self.names}.difference(self.floats))
        return (partial(self._rows, schema, part) for part in rows.read(self.floats, rest))

    def _rows(self, schema: Schema, part: Callable[[], Cells]) -> Rows:
        every = part()
        cells = self._with_targets(every) if self.request.options.skip_missing_target else every
        X = schema.read([cells.columns[i] for i in self.features], cells.where)
        values = {"y" if role == "target" else role: self._other(cells, role, schema) for role in self.others}
        if (exposure := values.pop("exposure", None)) is not None:
            self._check_counts(cells, values["y"], exposure)
            values |= {"y": (values["y"].T / exposure).T, "weight": values.get("weight", 1) * exposure}
        return Rows(X, values, cells.where, skipped=every.rows - cells.rows, warning=every.warning)

    def _with_targets(self, cells: Cells) -> Cells:
        """The batch without the rows whose target is missing."""
        if (place := self.others["target"][0]) in self.amounts:
            absent = np.isnan(self._numbers(cells, "target")).any(axis=1)
        else:
            absent = self._text(cells, place)[2]
        kept = np.flatnonzero(~absent)
        columns = {i: column.take(kept) for i, column in cells.columns.items()}
        return Cells(columns, len(kept), lambda row: cells.where(int(kept[row])))

    def _check_counts(self, cells: Cells, counts: Any, exposure: Any) -> None:
        """Refuses an exposure that is not a positive finite number, and a negative count as the target."""
        others, names = self.others, self.names
        counts = counts.reshape(len(exposure), len(others["target"]))
        for row in np.flatnonzero(~(exposure > 0) | np.isinf(exposure))[:1].tolist():
            raise DpolyError(
                f"{cells.where(row)}, column {names[others['exposure'][0]]!r}: the exposure is "
                f"{'missing' if np.isnan(exposure[row]) else f'{exposure[row]:g}'}, and must be a number above 0. "
                "Remove the row, or correct it."
            )
        for row, column in np.argwhere(counts < 0)[:1].tolist():
            raise DpolyError(
                f"{cells.where(row)}, column {names[others['target'][column]]!r}: the target is "
                f"{counts[row, column]:g}, and with an exposure it cannot be negative. Remove the row, or correct it."
            )

    def _other(self, cells: Cells, role: str, schema: Schema) -> Any:
        """The values of a non-feature role (target, weight, exposure, group or id) in one batch."""
        place = self.others[role][0]
        if role == "id":
            return stored_ids(cells.columns[place], id_type(schema.reading), self.ids_have_nulls)
        if place not in self.amounts:
            return self._labels(cells, role, schema.reading.get("labels") if role == "target" else None)
        values = self._numbers(cells, role)
        if role in self.integers and not np.isnan(values).any():
            return cells.columns[place].cast(self.integers[role]).to_numpy()
        return values[:, 0] if values.shape[1] == 1 else values

    def _numbers(self, cells: Cells, role: str) -> Any:
        return np.hstack([self.amounts[i].read(cells.columns[i], cells.where) for i in self.others[role]])

    def _labels(self, cells: Cells, role: str, classes: Any) -> Any:
        """The values of a text target or group, as an array of strings. A missing value is refused.

        A label that matches one of `classes`, for instance in another letter case, is replaced by that
        class's spelling. If the classes are "false" and "true" and every label matches, the result is
        boolean.
        """
        texts, index, absent = self._text(cells, place := self.others[role][0])
        for row in np.flatnonzero(absent)[:1].tolist():
            word, skip = texts[index[row]].as_py(), ", or pass --skip-missing-target" * (role == "target")
            real = f" If {word!r} is a real value, list what does mean missing in --missing, or give --missing ''."
            raise DpolyError(
                f"{cells.where(row)}, column {self.names[place]!r}: the value is missing. Remove the row, or fill it "
                f"in{skip}.{real * bool(word)}"
            )
        words = texts.to_numpy(zero_copy_only=False)
        if classes is not None:
            column = Categorical(
                "", (), categories=tuple(classes), keep_case=self.request.options.letter_case == "keep"
            )
            codes = column.levels(column.codes(texts)[:, None])
            if column.categories == BOOLEANS and (codes[index] < 2).all():
                return (codes == 1)[index]
            words = np.where(codes < column.size, np.array([*classes, ""], object)[codes], words)
        return words[index]

    def _text(self, cells: Cells, column: int) -> tuple[pa.Array, Any, Any]:
        """A column's distinct values as text, each row's index into them, and a mask of the missing rows."""
        texts, index = distinct(cells.columns[column], self.names[column])
        return texts, index, among(texts, self.request.options.missing or MISSING)[index]
