"""The values of a text column that has few, and the category of each."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

import pyarrow as pa

from dpoly.encoding.dates import looks_like_date, parsed_seconds
from dpoly.encoding.numerals import parse
from dpoly.errors import DpolyError

BOOLEANS = ("false", "true")
_WHOLE = re.compile(r"^(-?\d+)\.0+$")


def tidy(name: str) -> str:
    """The name with its accents composed and its white space collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def by_category(counts: Counter[str], letter_case: str | None) -> list[Counter[str]]:
    """The spellings of each category. 2.0 is 2, true is 1 where both occur, and a time is the same in any form."""
    found: dict[str | float, Counter[str]] = defaultdict(Counter)
    for (value, count), seconds in zip(counts.items(), _seconds(list(counts)), strict=True):
        key = tidy(value) if letter_case == "keep" else tidy(value).casefold()
        found[_WHOLE.sub(r"\1", key) if seconds is None else seconds][tidy(value)] += count
    if set(found) <= {*BOOLEANS, "0", "1"}:
        for digit, word in enumerate(BOOLEANS if set(found) & set(BOOLEANS) else ()):
            found[word] += found.pop(str(digit), Counter())
    return [spellings for spellings in found.values() if spellings]


def categories_of(counts: Counter[str], letter_case: str | None, column: str) -> tuple[str, ...]:
    """Sorted, each in its shortest spelling, and among those in its most frequent one."""
    groups, fold = by_category(counts, letter_case), str if letter_case == "keep" else str.casefold
    values = {_WHOLE.sub(r"\1", fold(value)) for spellings in groups for value in spellings}
    if values & set(BOOLEANS) and values <= {*BOOLEANS, "0", "1"}:
        return BOOLEANS
    mixed = [sorted(found) for found in groups if len(set(map(str.casefold, found))) < len(found)]
    if mixed and letter_case is None:
        first, second = min(mixed, key=lambda found: len(found[0]))[:2]
        both = f"{column} has both {first!r} and {second!r}"
        if len(first) < 3:  # short codes often differ by case alone
            raise DpolyError(
                f"The {both}. Are they one value? Give --letter-case merge or --letter-case keep."
            )
        warnings.warn(f"The {both}, read as one value. --letter-case keep tells them apart.", stacklevel=1)
    chosen = (min(found, key=lambda value: (len(value), -found[value], value)) for found in groups)
    return tuple(sorted(chosen, key=fold))


class Lookup:
    """A value's index among the categories, or -1. A number or a time matches however it is written, as 2 does 2.0."""

    def __init__(self, categories: Sequence[str], letter_case: str | None) -> None:
        self._exact = {category: i for i, category in enumerate(categories)}
        self._folded = (
            {} if letter_case == "keep" else {tidy(c).casefold(): i for c, i in self._exact.items()}
        )
        self._numbers = {_exact_number(category): i for category, i in self._exact.items()}
        self._numbers.pop(None, None)
        self._times = {seconds: i for i, seconds in enumerate(_seconds(categories)) if seconds is not None}

    def __call__(self, value: str) -> int:
        found = self._exact.get(value := tidy(value), self._folded.get(value.casefold()))
        if found is None and self._times and (seconds := _seconds([value])[0]) is not None:
            return self._times.get(seconds, -1)
        return self._numbers.get(_exact_number(value), -1) if found is None else found


def _seconds(texts: Sequence[str]) -> list[float | None]:
    """None for a text that is no date. Versions such as 2024.1.1 and 2024.01.1 are not taken for one time."""
    dates = [text.strip() if "-" in text or text[2:3] == "." else "" for text in texts]
    if not any(map(looks_like_date, dates)):
        return [None] * len(texts)
    return pa.array(parsed_seconds(pa.array(dates, pa.string())), from_pandas=True).to_pylist()


def _exact_number(text: str) -> float | None:
    """None also for a number with more digits than float64 tells apart."""
    number = parse(text, None)
    return number if number is not None and abs(number) < 2**53 else None


def holds_dates(counts: Counter[str], order: str | None = None) -> bool:
    return 2 * sum(looks_like_date(value, order) for value in counts) > len(counts)
