"""From the cells of a table to rows: encoded features, and the target, weight, group and id beside them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.data.ids import id_type, stored_ids
from dpoly.encoding.categories import BOOLEANS, Lookup
from dpoly.encoding.encoder import Encoder, different_texts, missing_value
from dpoly.errors import DpolyError
from dpoly.importing.catalog import Catalog
from dpoly.importing.roles import ROLES, Roles
from dpoly.importing.stream import Options, Request, Rows
from dpoly.importing.table import Cells, Slice
from dpoly.models.schema import Schema

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class RowPlan:
    """Which columns to read, and how. It goes with every task, so it holds no vocabulary.

    `others` has the columns of y, weight, exposure, group and id, and `names` the names of those columns. The ones in
    `as_text` are read as text, and those in `integers` keep their type.
    """

    features: list[int]
    others: dict[str, list[int]]
    names: dict[int, str]
    as_text: set[str]
    integers: dict[str, pa.DataType]
    ids_have_nulls: bool
    options: Options
    letter_case: str | None
    keep_gaps: bool

    @classmethod
    def of(cls, catalog: Catalog, roles: Roles, schema: Schema, request: Request) -> "RowPlan":
        options, header, evidence = request.options, catalog.header, catalog.evidence
        others = {
            "y" if role == "target" else role: roles.others[role] for role in ROLES[:-1] if roles.others[role]
        }
        if request.like is not None and not request.labelled:
            others = {name: columns for name, columns in others.items() if name == "id"}
        labels = schema.reading.get("labels")
        if options.skip_missing_target and "y" not in others:
            raise DpolyError("--skip-missing-target needs a target, and these rows are read without one.")
        if "exposure" in others and ("y" not in others or labels is not None):
            raise DpolyError("--exposure divides the target, so it needs a target of numbers.")
        declared = set(map(header.find, options.text))
        text_groups = any(i in declared or evidence[i].is_text(label=True) for i in others.get("group", ()))
        as_text = {*["y"] * (labels is not None), *["group"] * text_groups}
        numbers = [
            i for i, (_, column) in zip(roles.features, schema.placed(), strict=True) if column.is_number
        ]
        numbers += [i for name in others.keys() - as_text - {"id"} for i in others[name]]
        if not set(others.get("id", ())) & set(numbers):  # A text file's column is read in one way only.
            as_text.add("id")
        integers = {
            name: pa.uint64() if pa.uint64() in evidence[columns[0]].types else pa.int64()
            for name, columns in others.items()
            if name in ("y", "group") and len(columns) == 1 and evidence[columns[0]].is_integer
        }
        return cls(
            roles.features,
            others,
            {i: header.name(i) for columns in others.values() for i in columns},
            as_text,
            integers,
            any(evidence[i].has_nulls for i in others.get("id", ())),
            options,
            request.inherited("letter_case"),
            request.keep_gaps or bool(options.impute),
        )


class RowReader:
    def __init__(self, plan: RowPlan, schema: Schema) -> None:
        self._plan, self._schema, self._labels = plan, schema, schema.reading.get("labels")
        self._encoder = Encoder(schema, plan.keep_gaps, plan.options.missing, plan.letter_case)

    def parts(self, rows: Slice) -> Iterator[Callable[[], Rows]]:
        numbers: list[int] = []
        texts: list[int] = []
        for place, (_, column) in zip(self._plan.features, self._schema.placed(), strict=True):
            (numbers if column.is_number else texts).append(place)
        for name, places in self._plan.others.items():
            (texts if name in self._plan.as_text else numbers).extend(places)
        parts = rows.read(list(dict.fromkeys(numbers)), list(dict.fromkeys(texts)))
        return (partial(self._rows, part) for part in parts)

    def _rows(self, part: Callable[[], Cells]) -> Rows:
        every = part()
        cells = self._with_targets(every) if self._plan.options.skip_missing_target else every
        encoded = self._encoder([cells.columns[i] for i in self._plan.features], cells.where)
        values = {name: self._other(cells, name) for name in self._plan.others}
        if (exposure := values.pop("exposure", None)) is not None:
            self._check_counts(cells, values["y"], exposure)
            values |= {"y": (values["y"].T / exposure).T, "weight": values.get("weight", 1) * exposure}
        return Rows(
            encoded.X,
            values,
            cells.where,
            encoded.unseen,
            missing_text=encoded.missing_text,
            skipped=every.rows - cells.rows,
            warning=_totals_warning(every),
        )

    def _with_targets(self, cells: Cells) -> Cells:
        if "y" in self._plan.as_text:
            words, index = self._text(cells, self._plan.others["y"][0])
            absent = np.isin(words, list(self._encoder.missing))[index]
        else:
            absent = np.isnan(self._numbers(cells, "y")).any(axis=1)
        kept = np.flatnonzero(~absent)
        columns = {i: column.take(kept) for i, column in cells.columns.items()}
        return Cells(columns, len(kept), lambda row: cells.where(int(kept[row])))

    def _check_counts(self, cells: Cells, counts: Any, exposure: Any) -> None:
        others, names = self._plan.others, self._plan.names
        counts = counts.reshape(len(exposure), len(others["y"]))
        for row in np.flatnonzero(~(exposure > 0) | np.isinf(exposure))[:1].tolist():
            raise DpolyError(
                f"{cells.where(row)}, column {names[others['exposure'][0]]!r}: the exposure is "
                f"{'missing' if np.isnan(exposure[row]) else f'{exposure[row]:g}'}, and must be a number above 0. "
                "Remove the row, or correct it."
            )
        for row, column in np.argwhere(counts < 0)[:1].tolist():
            raise DpolyError(
                f"{cells.where(row)}, column {names[others['y'][column]]!r}: the target is "
                f"{counts[row, column]:g}, and with an exposure it cannot be negative. Remove the row, or correct it."
            )

    def _other(self, cells: Cells, name: str) -> Any:
        plan, place = self._plan, self._plan.others[name][0]
        kind = id_type(self._schema.reading) if name == "id" else None
        if name == "id" and (kind is not None or name in plan.as_text):
            return stored_ids(cells.columns[place], kind, plan.ids_have_nulls)
        if name in plan.as_text:
            return self._texts(cells, name, place)
        values = self._numbers(cells, name)
        if name in plan.integers and not np.isnan(values).any():
            return cells.columns[place].cast(plan.integers[name]).to_numpy()
        return values[:, 0] if values.shape[1] == 1 else values

    def _numbers(self, cells: Cells, name: str) -> Any:
        columns = (
            self._encoder.numbers(cells.columns[i], self._plan.names[i], cells.where)
            for i in self._plan.others[name]
        )
        return self._encoder.blanked(
            np.column_stack([each.to_numpy(zero_copy_only=False) for each in columns])
        )

    def _texts(self, cells: Cells, name: str, column: int) -> Any:
        words, index = self._text(cells, column)
        for row in np.flatnonzero(np.isin(words, list(self._encoder.missing))[index])[:1].tolist():
            place = f"{cells.where(row)}, column {self._plan.names[column]!r}"
            skip = ", or pass --skip-missing-target" * (name == "y")
            raise missing_value(place, words[index[row]], f"Remove the row, or fill it in{skip}")
        if name != "y" or self._labels is None:
            return np.array(words, object)[index]
        codes = np.array(list(map(Lookup(self._labels, self._plan.letter_case), words)), int)
        if tuple(self._labels) == BOOLEANS and (codes[index] >= 0).all():
            return (codes == 1)[index]
        return np.array(
            [self._labels[k] if k >= 0 else word for k, word in zip(codes, words, strict=True)], object
        )[index]

    def _text(self, cells: Cells, column: int) -> tuple[list[str], Any]:
        """The different values of a column, and each row's index among them."""
        values, index = different_texts(cells.columns[column], self._plan.names[column])
        return values.to_pylist(), index


def _totals_warning(cells: Cells) -> str | None:
    """A spreadsheet's row of totals has such a word and empty cells, and would pass for a row with gaps."""
    words = [
        column[-1].as_py() for column in cells.columns.values() if cells.rows and column.type == pa.string()
    ]
    if "" in words and any(_TOTAL.fullmatch(word or "") for word in words):
        return f"{cells.where(cells.rows - 1)} looks like a row of totals. If it is, remove it."
    return None
