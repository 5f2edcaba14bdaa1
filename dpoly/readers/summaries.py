"""Finding the rows of a spreadsheet that are no data: totals, subtotals, and notes under the table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.columns.number import parse_numbers
from dpoly.readers.dialect import Record, numerals_among

_TOTAL = re.compile(r"(?i)((grand )?totals?|sum):?")
_SUBTOTAL = re.compile(r"(?i)((.* )?(sub[ -]?)?totals?|(sub[ -]?)?total .*|sum):?")
# These words are also ordinary categories, so they mark a summary only next to a total.
_STATISTIC = re.compile(r"(?i)(average|avg|mean|median|count|min(imum)?|max(imum)?)[.:]?")

Row = list[str]


def summary_rows(records: Sequence[Record], is_end: bool) -> list[int]:
    """The places of such rows among some of a table's, which with `is_end` are its last."""
    width = max((len(cells) for *_, cells in records), default=0)
    rows = [cells + [""] * (width - len(cells)) for *_, cells in records]
    end = len(rows)
    while is_end and end and _is_note(rows, end - 1):
        end -= 1
    totals = _subtotals(rows, end)
    for i in range(1, end):
        if i - 1 in totals and label_of(rows[i], _STATISTIC) is not None and "" in rows[i]:
            totals.add(i)
    if (
        is_end
        and end
        and _is_last_total([row for i, row in enumerate(rows[:end]) if i not in totals or i == end - 1])
    ):
        totals.add(end - 1)
    # A row that has one value may be data, unless a blank row or a total sets it apart.
    apart = [i for i in range(max(end, 1), len(rows)) if i - 1 in totals or records[i][0] > records[i - 1][1]]
    return sorted(totals.union(range(apart[0], len(rows)) if apart else ()))


def left_out(name: str, records: Sequence[Record], places: Sequence[int]) -> str | None:
    """The sentence that tells the user of those rows."""
    if not places:
        return None
    label = next(cell for cell in records[places[0]][2] if cell)[:40]
    if len(places) == 1:
        return f"The row {label!r} of {name} holds totals or a note, so it is left out."
    return (
        f"{len(places):,} rows of {name} hold totals or notes, so they are left out. The first is {label!r}."
    )


def label_of(row: Row, pattern: re.Pattern[str] = _SUBTOTAL) -> int | None:
    """The place of the cell that matches the pattern, if the row's other cells are numbers or empty."""
    if len(places := [j for j, cell in enumerate(row) if pattern.fullmatch(cell)]) != 1:
        return None
    others = [cell for j, cell in enumerate(row) if cell and j != places[0]]
    return places[0] if numerals_among(others) == set(others) else None


def _subtotals(rows: list[Row], end: int) -> set[int]:
    """Labelled rows before `end`. All rows with their label must be empty in a column that every row of data fills."""
    labelled = {i: place for i in range(end) if (place := label_of(rows[i])) is not None}
    if not labelled:
        return set()
    data = [row for i, row in enumerate(rows[:end]) if i not in labelled and sum(map(bool, row)) > 1]
    data = [row for row in data if label_of(row, _STATISTIC) is None or "" not in row]
    full = [j for j, column in enumerate(zip(*data, strict=True)) if all(column)] if len(data) > 1 else []
    alike = defaultdict(list)
    for place in set(labelled.values()):
        for row in rows[:end]:
            alike[place, row[place]].append(row)
    are_totals = {
        key: any(not any(row[j] for row in alike[key]) for j in full)
        for key in {(place, rows[i][place]) for i, place in labelled.items()}
    }
    return {i for i, place in labelled.items() if are_totals[place, rows[i][place]]}


def _is_note(rows: list[Row], i: int) -> bool:
    """It has only one text, which no earlier row has in that column, in a table of three columns or more."""
    filled = [(j, cell) for j, cell in enumerate(rows[i]) if cell]
    if len(filled) != 1 or sum(map(bool, rows[0])) < 3 or numerals_among([filled[0][1]]):
        return False
    return all(row[filled[0][0]] != filled[0][1] for row in rows[:i])


def _is_last_total(rows: list[Row]) -> bool:
    """Whether the last row is the totals of a table, whose other rows may be only the end of it.

    It may say so, as no row above does. It then has an empty cell, or a number that can be its column's sum. Without a
    label it needs both: an empty cell that every other row fills, and a number that is exactly the sum.
    """
    *above, last = rows
    if len(above) < 2:
        return False
    place = label_of(last, _TOTAL)
    others = [j for j, cell in enumerate(last) if cell and j != place]
    columns = (
        parse_numbers(pa.array([row[j] for row in rows], pa.string()), mark) for j in others for mark in ".,"
    )
    if place is not None:
        is_new = not any(last[place] in row for row in above)
        return (
            is_new and bool(others) and ("" in last or any(_ends_in_a_sum(each, np.inf) for each in columns))
        )
    lacks_a_cell = any(not cell and all(row[j] for row in above) for j, cell in enumerate(last))
    if not lacks_a_cell or numerals_among(last) != set(filter(None, last)):
        return False
    return any(np.count_nonzero(each[:-1]) > 9 and _ends_in_a_sum(each, 1.001) for each in columns)


def _ends_in_a_sum(numbers: Any, most: float) -> bool:
    """Whether the last number is from 1 to `most` times the sum of the others."""
    above, total = np.nan_to_num(numbers[:-1]), abs(numbers[-1])
    return bool(
        np.count_nonzero(above) > 1 and 0 < 0.999 * abs(above.sum()) < total < most * abs(above.sum())
    )
