"""Finds the summary rows of a spreadsheet or CSV file, which are not data: totals, subtotals and footnotes."""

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
# Labels such as "average" or "count" can also be ordinary category values. So a row with such a label is
# treated as a summary only if it directly follows a total or another summary row.
_STATISTIC = re.compile(r"(?i)(average|avg|mean|median|count|min(imum)?|max(imum)?)[.:]?")

Row = list[str]


def summary_rows(records: Sequence[Record], is_end: bool) -> list[int]:
    """The indices of the `records` that are totals, subtotals or footnotes.

    `records` are consecutive rows of a table. `is_end` is true if they include its last row; only then are
    footnotes and a final row of totals looked for.
    """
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
    # A final row with a single filled cell could be data. Such rows count as footnotes only from the first
    # one that follows a blank line or a total.
    apart = [i for i in range(max(end, 1), len(rows)) if i - 1 in totals or records[i][0] > records[i - 1][1]]
    return sorted(totals.union(range(apart[0], len(rows)) if apart else ()))


def left_out(name: str, records: Sequence[Record], places: Sequence[int]) -> str | None:
    """The warning that the summary rows at the indices `places` were left out, or None if there are none."""
    if not places:
        return None
    label = next(cell for cell in records[places[0]][2] if cell)[:40]
    if len(places) == 1:
        return f"The row {label!r} of {name} holds totals or a note, so it is left out."
    return (
        f"{len(places):,} rows of {name} hold totals or notes, so they are left out. The first is {label!r}."
    )


def label_of(row: Row, pattern: re.Pattern[str] = _SUBTOTAL) -> int | None:
    """The column index of the row's summary label (by default a text such as "Total"), or None.

    Exactly one cell must match `pattern`, and all other cells must be numbers or empty.
    """
    if len(places := [j for j, cell in enumerate(row) if pattern.fullmatch(cell)]) != 1:
        return None
    others = [cell for j, cell in enumerate(row) if cell and j != places[0]]
    return places[0] if numerals_among(others) == set(others) else None


def _subtotals(rows: list[Row], end: int) -> set[int]:
    """The indices of the total and subtotal rows among `rows[:end]`.

    Such a row has a label like "Total" or "East Total". Since that text could be a real category, there must
    also be a column that every data row fills, and that is empty in every row with that label.
    """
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
    """Whether row i could be a footnote under the table.

    It must have exactly one filled cell, which is not a number and does not occur higher up in its column.
    The table must have at least three columns.
    """
    filled = [(j, cell) for j, cell in enumerate(rows[i]) if cell]
    if len(filled) != 1 or sum(map(bool, rows[0])) < 3 or numerals_among([filled[0][1]]):
        return False
    return all(row[filled[0][0]] != filled[0][1] for row in rows[:i])


def _is_last_total(rows: list[Row]) -> bool:
    """Whether the last of `rows` is a row of totals. The rows above it may be only the end of the table.

    If it has a label such as "Total" that no row above has, it also needs an empty cell, or a number that is
    at least the sum of the numbers above it. Without a label, it needs both an empty cell in a column that
    all other rows fill, and a number within 0.1% of the sum of at least ten non-zero numbers above it.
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
    """Whether the last number's magnitude is between 0.999 and `most` times that of the sum of the others."""
    above, total = np.nan_to_num(numbers[:-1]), abs(numbers[-1])
    return bool(
        np.count_nonzero(above) > 1 and 0 < 0.999 * abs(above.sum()) < total < most * abs(above.sum())
    )
