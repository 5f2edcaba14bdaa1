"""Numbers as people write them: either decimal mark, and perhaps digits in groups."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from dpoly.errors import DpolyError

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")

# Also what only looks like a number, such as $5 or 12 kg: one-hot encoding those would be a misreading.
_NUMERAL = re.compile(
    r"[-+−(]?[$€£¥]?\s?[-−]?[.,]?\d[\d.,'’\s]*([eE][-+−]?\d+)?(\s?[%$€£¥°)+-]|[kmc]?[gmls]|h|\s[^\W\d]{1,3})?|[-+]?inf(inity)?",
    re.IGNORECASE,
)
_EITHER_WAY = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


def looks_numeric(text: str) -> bool:
    return _NUMERAL.fullmatch(text) is not None


def holds_numbers(counts: Mapping[str, int]) -> bool:
    """Whether a column with these values, none of them missing, is one of numbers, perhaps with mistakes."""
    words = [value for value in counts if not looks_numeric(value)]
    return has_stray_words(counts) or 2 * sum(counts[word] for word in words) <= sum(counts.values())


def has_stray_words(values: Collection[str]) -> bool:
    """Whether different values are numbers but for one or two, as where a marker for gaps has not been named."""
    words = sum(not looks_numeric(value) for value in values)
    return words in (1, 2) and len(values) > words + 4


@cache
def _pattern(decimal: str, grouped: bool) -> re.Pattern[str]:
    marks = "'’ \u00a0\u202f\u2009" + ("," if decimal == "." else ".") * grouped
    whole = rf"\d+|[1-9]\d{{0,2}}(?P<mark>[{marks}])\d{{3}}((?P=mark)\d{{3}})*"
    point = re.escape(decimal)
    return re.compile(
        rf"[-+]?((({whole})({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE | re.ASCII
    )


def parse(text: str, decimal: str | None) -> float | None:
    """The number, or None. True and false are 1 and 0.

    Where `decimal` is not known, it is a point, and no comma groups digits.
    """
    if text.lower() in ("false", "true"):
        return float(text.lower() == "true")
    text = text.replace("−", "-")
    if not (match := _pattern(decimal or ".", decimal is not None).fullmatch(text)):
        return None
    return float((text.replace(match["mark"], "") if match["mark"] else text).replace(",", "."))


def _marks(cells: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """By decimal mark, a cell that proves it, and a cell in which it may also group digits."""
    proof: dict[str, str] = {}
    doubt: dict[str, str] = {}
    for cell in cells:
        if _EITHER_WAY.fullmatch(cell):
            doubt.setdefault(cell[-4], cell)
        elif "," in cell or "." in cell and ("." not in proof or cell.count(".") > 1):
            fits = [mark for mark in ".," if parse(cell, mark) is not None]
            if len(fits) == 1:
                proof.setdefault(fits[0], cell)
    return proof, doubt


def telling_marks(cells: Iterable[str]) -> list[str]:
    """At most four of the cells, which tell as much of the decimal mark as all do."""
    return [cell for examples in _marks(cells) for cell in examples.values()]


def decimal_mark(cells: Iterable[str], separator: str, file: str) -> str | None:
    """The mark that these numbers prove, or None if they have none."""
    proof, doubt = _marks(cells)
    if len(proof) == 2:
        raise DpolyError(
            f"{file} has both {proof['.']!r} and {proof[',']!r}. Write all numbers with one decimal mark, or "
            "give --decimal and name the other column in --text or --drop."
        )
    if not proof and (example := doubt.get(",") or separator == ";" and doubt.get(".")):
        raise DpolyError(
            f"In {file}, {example!r} may have decimals or thousands. Give the decimal mark: --decimal . or --decimal ,"
        )
    return next(iter(proof), None)
