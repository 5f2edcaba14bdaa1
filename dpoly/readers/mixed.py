"""Converts a column that mixes numeric cells with text cells, as Excel and JSON allow, so it can be read as text."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from dpoly.columns.number import EITHER_WAY, NUMERAL
from dpoly.columns.text import matching


def with_fractions_as_text(cells: Sequence[Any], decimal: str | None) -> tuple[list[Any], bool]:
    """Replaces each non-integer float among `cells` with text that will be parsed back to the same number.

    Returns the new cells, and whether the column might use a decimal comma. It might if the option `decimal`
    is a comma, or if a text cell is a number with a comma, or is ambiguous like 1.250. In that case floats
    are written without any decimal mark.
    """
    texts = pa.array([cell for cell in cells if type(cell) is str], pa.string())
    numerals = texts.filter(matching(texts, NUMERAL))
    in_doubt = decimal == "," or bool(matching(numerals, ",|" + EITHER_WAY % ".").any())
    write = _without_mark if in_doubt else _with_point
    return [write(cell) if type(cell) is float and 0 < cell % 1 < 1 else cell for cell in cells], in_doubt


def _with_point(number: float) -> str:
    """Writes a float so that its point cannot be taken for a thousands separator: 1.125 becomes "1.1250"."""
    return repr(number) + "0" * bool(re.fullmatch(EITHER_WAY % ".", repr(abs(number))))


def _without_mark(number: float) -> str:
    """Writes a float in exponent notation without a decimal mark: 2.5 becomes "25e-1"."""
    sign, digits, exponent = Decimal(repr(number)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
