"""From the cells of one table to rows: encoded features, and the target, weight, group and id beside them."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from dpoly.encoding.categories import BOOLEANS, Lookup
from dpoly.encoding.encoder import Encoder, missing_value
from dpoly.errors import DpolyError
from dpoly.importing.roles import ROLES, Header, Roles
from dpoly.importing.stream import Request, Rows
from dpoly.models.schema import Schema

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class Cells:
    """Some rows: float64 columns and then trimmed text ones, each named by its position in the file."""

    batch: pa.RecordBatch
    where: Callable[[int], str]


class Table(Protocol):
    header: Header

    def is_text(self, column: int, label: bool) -> bool:
        """A `label`, which is a target or a group, must come back as it was written."""

    def parts(self, numbers: list[int], texts: list[int]) -> Iterator[Callable[[], Cells]]: ...


class RowReader:
    def __init__(
        self, table: Table, roles: Roles, schema: Schema, request: Request, text_groups: bool
    ) -> None:
        options = request.options
        self._table, self._features, self._skip = table, roles.features, options.skip_missing_target
        self._case, self._labels = request.inherited("letter_case"), schema.reading.get("labels")
        self._encoder = Encoder(
            schema, request.keep_gaps or bool(options.impute), options.missing, self._case
        )
        self._is_number = [column.is_number for _, column in schema.placed()]
        wanted = {"y" if role == "target" else role: roles.others[role] for role in ROLES[:-1]}
        if request.like is not None and not request.labelled:
            wanted = {"id": wanted["id"]}
        self._others = {name: places for name, places in wanted.items() if places}
        if self._skip and "y" not in self._others:
            raise DpolyError("--skip-missing-target needs a target, and these rows are read without one.")
        if "exposure" in self._others and ("y" not in self._others or self._labels is not None):
            raise DpolyError("--exposure divides the target, so it needs a target of numbers.")
        self._as_text = {*["y"] * (self._labels is not None), *["group"] * text_groups}
        numbers = [i for i, number in zip(self._features, self._is_number, strict=True) if number]
        numbers += [i for name in wanted.keys() - self._as_text - {"id"} for i in wanted[name]]
        if not set(wanted["id"]) & set(numbers):  # A column is read in one way only.
            self._as_text.add("id")

    def parts(self) -> Iterator[Callable[[], Rows]]:
        numbers: list[int] = []
        texts: list[int] = []
        for place, number in zip(self._features, self._is_number, strict=True):
            (numbers if number else texts).append(place)
        for name, places in self._others.items():
            (texts if name in self._as_text else numbers).extend(places)
        parts = self._table.parts(list(dict.fromkeys(numbers)), list(dict.fromkeys(texts)))
        return (partial(self._rows, part) for part in parts)

    def _rows(self, part: Callable[[], Cells]) -> Rows:
        every = part()
        _warn_of_totals(every)
        cells = self._with_targets(every) if self._skip else every
        encoded = self._encoder([cells.batch[str(i)] for i in self._features], cells.where)
        values = {name: self._other(cells, name) for name in self._others}
        if (exposure := values.pop("exposure", None)) is not None:
            self._check_counts(cells, values["y"], exposure)
            values |= {"y": (values["y"].T / exposure).T, "weight": values.get("weight", 1) * exposure}
        skipped = every.batch.num_rows - cells.batch.num_rows
        return Rows(
            encoded.X, values, cells.where, encoded.unseen, missing_text=encoded.missing_text, skipped=skipped
        )

    def _with_targets(self, cells: Cells) -> Cells:
        if "y" in self._as_text:
            words, index = self._text(cells, self._others["y"][0])
            absent = np.isin(words, list(self._encoder.missing))[index]
        else:
            absent = np.isnan(self._other(cells, "y")).reshape(-1, len(self._others["y"])).any(axis=1)
        kept = np.flatnonzero(~absent)
        return Cells(cells.batch.take(kept), lambda row: cells.where(int(kept[row])))

    def _check_counts(self, cells: Cells, counts: Any, exposure: Any) -> None:
        header, counts = self._table.header, counts.reshape(len(exposure), len(self._others["y"]))
        for row in np.flatnonzero(~(exposure > 0) | np.isinf(exposure))[:1].tolist():
            raise DpolyError(
                f"{cells.where(row)}, {header.describe(self._others['exposure'][0])}: the exposure is "
                f"{'missing' if np.isnan(exposure[row]) else f'{exposure[row]:g}'}, and must be a number above 0. "
                "Remove the row, or correct it."
            )
        for row, column in np.argwhere(counts < 0)[:1].tolist():
            raise DpolyError(
                f"{cells.where(row)}, {header.describe(self._others['y'][column])}: the target is "
                f"{counts[row, column]:g}, and with an exposure it cannot be negative. Remove the row, or correct it."
            )

    def _other(self, cells: Cells, name: str) -> Any:
        places = self._others[name]
        if name not in self._as_text:
            values = np.column_stack([cells.batch[str(i)].to_numpy(zero_copy_only=False) for i in places])
            return self._encoder.blanked(values[:, 0] if len(places) == 1 else values)
        words, index = self._text(cells, places[0])
        for k in [k for k, word in enumerate(words) if word in self._encoder.missing and name != "id"][:1]:
            place = f"{cells.where(int(np.argmax(index == k)))}, {self._table.header.describe(places[0])}"
            skip = ", or pass --skip-missing-target" * (name == "y")
            raise missing_value(place, words[k], f"Remove the row, or fill it in{skip}")
        if name != "y" or self._labels is None:
            return np.array(words, object)[index]
        codes = np.array(list(map(Lookup(self._labels, self._case), words)), int)
        if tuple(self._labels) == BOOLEANS and (codes >= 0).all():
            return (codes == 1)[index]
        return np.array(
            [self._labels[k] if k >= 0 else word for k, word in zip(codes, words, strict=True)], object
        )[index]

    def _text(self, cells: Cells, column: int) -> tuple[list[str], Any]:
        """The different values of a column, and each row's index among them."""
        encoded = cells.batch[str(column)].dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _warn_of_totals(cells: Cells) -> None:
    """A spreadsheet's row of totals has such a word and empty cells, and would pass for a row with gaps."""
    if last := cells.batch.num_rows:
        words = [
            column[-1].as_py() for column in cells.batch.columns if not pa.types.is_floating(column.type)
        ]
        if "" in words and any(_TOTAL.fullmatch(word or "") for word in words):
            warnings.warn(
                f"{cells.where(last - 1)} looks like a row of totals. If it is, remove it.", stacklevel=1
            )
