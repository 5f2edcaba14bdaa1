"""A column in which some cells are numbers and others are text, as in a workbook or in JSON."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from dpoly.columns.number import EITHER_WAY, NUMERAL
from dpoly.columns.text import matching


def with_fractions_as_text(cells: Sequence[Any], decimal: str | None) -> tuple[list[Any], bool]:
    """The cells with each fraction as text that no decimal mark misreads, and whether the mark is in doubt.

    It is in doubt if `decimal` is a comma, or if some numeral that was entered as text may have a decimal comma.
    """
    texts = pa.array([cell for cell in cells if type(cell) is str], pa.string())
    numerals = texts.filter(matching(texts, NUMERAL))
    in_doubt = decimal == "," or bool(matching(numerals, ",|" + EITHER_WAY % ".").any())
    write = _without_mark if in_doubt else _with_point
    return [write(cell) if type(cell) is float and 0 < cell % 1 < 1 else cell for cell in cells], in_doubt


def _with_point(number: float) -> str:
    """1.125 is 1.1250."""
    return repr(number) + "0" * bool(re.fullmatch(EITHER_WAY % ".", repr(abs(number))))


def _without_mark(number: float) -> str:
    """2.5 is 25e-1."""
    sign, digits, exponent = Decimal(repr(number)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
