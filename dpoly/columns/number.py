"""Numeric columns, from numeric types or from text with decimal commas, grouped digits, currency or percent signs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.base import Column, Hints, Where
from dpoly.columns.date_text import DAY
from dpoly.columns.profile import FEW_LEVELS, Profile, are_levels
from dpoly.columns.text import decoded, floats, is_text, matching, replaced
from dpoly.columns.time_of_day import CLOCK, clock_seconds
from dpoly.errors import DpolyError, Misjudged

# Matches text that looks like a number. It includes forms that cannot be parsed, such as "12 kg", so that
# such a column is refused with an error instead of being read as categories.
NUMERAL = (
    r"(?i)^([-+−(]?[$€£¥]?\s?[-−]?[.,]?\d[\d.,'’\s\x{a0}\x{202f}\x{2009}]*(e[-+−]?\d+)?"
    r"([\s\x{a0}]?[%$€£¥°)+-]|[kmc]?[gmls]|h|\s\pL{1,3})?|[-+]?inf(inity)?)$"
)
# Matches a duration as pandas writes it, such as "0 days 08:45:00".
_DURATION = rf"^(?P<days>-?\d+) days?(?: \+?{CLOCK})?$"
_BOOLEAN = r"(?i)^(true|false)$"
# A template that matches numbers such as 1,234 or 1.234, whose mark could be either a decimal mark or a
# thousands separator. Substitute the marks to test for %s.
EITHER_WAY = r"^\D*[1-9]\d{0,2}[%s]\d{3}\D*$"
_CURRENCY = r"[\s\x{a0}]?[$€£¥][\s\x{a0}]?"


@dataclass(frozen=True)
class Number(Column):
    """A column of numbers. Booleans are read as 1 and 0, and durations as seconds.

    `decimal` is the decimal mark of the column's text, or None if none has been seen. `sentinels` are
    numbers, such as -999, that a fit has found to mean a missing value. `empty` means that every training
    value was missing, so that all later values are treated as missing too.
    """

    kind = "number"
    is_plain = True

    decimal: str | None = None
    sentinels: tuple[float, ...] = ()
    empty: bool = False

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        """Accepts numeric types, and text in which all but a few distinct values look like numbers.

        `read` later refuses those few stray words, with their location.
        """
        texts, counts = profile.common(hints.markers)
        if profile.categorical or not all(is_numeric(kind) or is_text(kind) for kind in profile.types):
            return False
        if not len(texts):
            return True
        # Codes with a leading zero, or with 16 or more digits, would be changed by parsing, so they are not
        # numbers. The exception is long numbers that mostly occur only once, which are taken to be
        # timestamps.
        if (
            matching(texts, r"^0\d+$").any()
            or matching(texts, r"^-?\d{16,}$").any()
            and np.median(counts) > 1
        ):
            return False
        words = ~matching(texts, NUMERAL) & ~matching(texts, _BOOLEAN) & ~matching(texts, _DURATION)
        unread = np.isnan(parse_numbers(texts, ".")) & np.isnan(parse_numbers(texts, ","))
        if are_levels(counts, unread):
            return False
        numerals = np.sum(~words) + FEW_LEVELS * any(map(is_numeric, profile.types))
        return not words.any() or words.sum() <= max(2, numerals / 100) and numerals >= 2 * words.sum()

    @classmethod
    def conventions(cls, profile: Profile, hints: Hints) -> dict[str, str]:
        evidence = _decimal_evidence(profile)
        return {"decimal": next(iter(evidence))} if len(evidence) == 1 else {}

    def following(self, profile: Profile, hints: Hints) -> Self:
        texts, evidence = (
            profile.texts.arrays()[0],
            {} if hints.decimal or self.empty else _decimal_evidence(profile),
        )
        if len(evidence) == 2:
            raise DpolyError(
                f"The column {self.name!r} has both {evidence['.']!r} and {evidence[',']!r}. Write all numbers "
                "with one decimal mark, or give --decimal."
            )
        # In a comma-separated file, a value such as 1.234 is taken to have a decimal point. So the decimal
        # mark from earlier files is not carried over.
        earlier = (
            None if profile.separator == "," and matching(texts, EITHER_WAY % ".").any() else self.decimal
        )
        decimal = hints.decimal or next(iter(evidence), None) or hints.shown.get("decimal") or earlier
        doubtful = texts.filter(matching(texts, EITHER_WAY % (",." if profile.separator == ";" else ",")))
        if len(doubtful) and decimal is None and not self.empty:
            raise Misjudged(
                f"In the column {self.name!r}, {doubtful[0].as_py()!r} may have decimals or thousands. Give the "
                "decimal mark: --decimal . or --decimal , (in a frame, convert the column to numbers).",
                self.name,
            )
        priced = texts.filter(matching(texts, _CURRENCY))
        if len(currencies := replaced(priced, ("[^$€£¥]", "")).unique()) > 1:
            found = " and ".join(currencies.to_pylist())
            raise DpolyError(
                f"The column {self.name!r} has amounts in {found}. Convert them to one currency."
            )
        return replace(super().following(profile, hints), decimal=decimal)

    def extended(self, given: Column) -> Column:
        return (
            replace(given, name=self.name) if self.empty and given.width == 1 and not given.is_coded else self
        )

    @property
    def gap_numbers(self) -> tuple[float, ...]:
        """The numbers that mean a missing value: the numeric ones among `missing`, and the `sentinels`."""
        return numeric_markers(self.missing) + self.sentinels

    def __str__(self) -> str:
        if self.empty:
            return "number, only gaps and not used"
        return "number" + "".join(f" with {value:g} as a gap" for value in self.sentinels)

    def read(self, array: pa.Array, where: Where) -> Any:
        if self.empty:
            return np.full((len(array), 1), np.nan)
        if pa.types.is_duration((array := decoded(array)).type):
            values = array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
        elif is_numeric(array.type):
            values = floats(array)
        else:
            problem = (
                "is not a number. Correct it, or if it stands for a missing one, read its file with --missing. When "
                "you first import or train on a file, --text reads a column as categories, --drop leaves it out, "
                "--decimal gives its decimal mark, and --skip-lines passes over what is above the header."
            )
            values = self.parsed(array, partial(parse_numbers, decimal=self.decimal), where, problem)
        return blanked(values, self.gap_numbers)[:, None]

    def to_arrow(self, values: Any) -> pa.Array:
        return pa.array(values[:, 0], from_pandas=True)

    def onnx_features(self, graph: Any, value: str) -> str:
        for number in in_either_precision(self.gap_numbers):
            value = graph("Where", graph("Equal", value, number), np.nan, value)
        return graph("Mul", value, np.nan) if self.empty else value


def is_numeric(kind: pa.DataType) -> bool:
    types = pa.types
    tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_duration
    return types.is_null(kind) or any(test(kind) for test in tests)


def is_boolean(profile: Profile, hints: Hints) -> bool:
    return (
        any(map(pa.types.is_boolean, profile.types))
        or matching(profile.common(hints.markers)[0], _BOOLEAN).any()
    )


def parse_numbers(texts: pa.Array, decimal: str | None) -> Any:
    """Parses each text as a float64, with NaN where it is not a number.

    `decimal` is "." or ",", and the other mark may then separate thousands. With None, the decimal mark is a
    point and commas are not accepted.
    """
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    if decimal != ",":
        with suppress(pa.ArrowInvalid):
            return floats(texts)
    if matching(texts, _DURATION).any():
        found = pc.extract_regex(texts, _DURATION)
        return DAY * floats(pc.struct_field(found, "days")) + clock_seconds(found)
    percent = matching(texts, "%$")
    texts = replaced(
        texts,
        (r"(?i)^true$", "1"),
        (r"(?i)^false$", "0"),
        ("−", "-"),
        (r"^\((.*)\)$", r"-\1"),
        (rf"{_CURRENCY}|[\s\x{{a0}}]?%$", ""),
    )
    marks = r"'’ \x{a0}\x{202f}\x{2009}" + {None: "", ".": ",", ",": "."}[decimal]
    whole, point = rf"(\d+|[1-9]\d{{0,2}}([{marks}]\d{{3}})+)", re.escape(decimal or ".")
    valid = matching(texts, rf"(?i)^[-+]?(({whole}({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf|infinity)$")
    digits = replaced(pc.if_else(pa.array(valid), texts, None), (f"[{marks}]", ""), (",", "."), (r"^\+", ""))
    return floats(digits) / np.where(percent, 100, 1)


def numeric_markers(missing: Sequence[str] | None) -> tuple[float, ...]:
    """Those of the missing-value markers that are numbers, such as "-999", as floats."""
    numbers = parse_numbers(pa.array(missing, pa.string()), None) if missing else np.zeros(0)
    return tuple(numbers[~np.isnan(numbers)].tolist())


def blanked(values: Any, numbers: Sequence[float]) -> Any:
    """The values, with NaN wherever they equal one of `numbers` (exactly, or after rounding to float32)."""
    return np.where(np.isin(values, in_either_precision(numbers)), np.nan, values) if numbers else values


def in_either_precision(numbers: Sequence[float]) -> list[float]:
    """The numbers together with their float32 roundings, so that a marker like -999.9 is found in float32 data too."""
    narrow = [float(np.float32(each)) for each in numbers if abs(each) <= float(np.finfo(np.float32).max)]
    return list(dict.fromkeys([*numbers, *narrow]))


def _decimal_evidence(profile: Profile) -> dict[str, str]:
    """Maps each decimal mark that the column provably uses to an example that parses only with that mark."""
    texts, evidence = (
        profile.texts.arrays()[0],
        {profile.decimal: f"1{profile.decimal}5"} if profile.decimal else {},
    )
    if len(texts) and len(
        texts := texts.filter(matching(texts, "[.,]") & ~matching(texts, EITHER_WAY % ".,"))
    ):
        point, comma = (~np.isnan(parse_numbers(texts, mark)) for mark in ".,")
        found = {".": point & ~comma, ",": comma & ~point}
        evidence |= {mark: texts[int(only.argmax())].as_py() for mark, only in found.items() if only.any()}
    return evidence
