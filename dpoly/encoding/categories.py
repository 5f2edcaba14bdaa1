"""The values of a text column that has few, and the category of each."""

import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

from dpoly.encoding.dates import looks_like_date
from dpoly.encoding.numerals import parse
from dpoly.errors import DpolyError

BOOLEANS = ("false", "true")


def tidy(name: str) -> str:
    """The name with its accents composed and its white space collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def categories_of(counts: Counter[str], letter_case: str | None, column: str) -> tuple[str, ...]:
    """Sorted, each in its most frequent spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for value, count in counts.items():
        spellings[tidy(value) if letter_case == "keep" else tidy(value).casefold()][tidy(value)] += count
    if spellings and set(spellings) <= set(BOOLEANS):
        return BOOLEANS
    mixed = [sorted(found) for key, found in spellings.items() if len(found) > 1]
    if mixed and letter_case is None:
        first, second = min(mixed, key=lambda found: len(found[0]))[:2]
        both = f"{column} has both {first!r} and {second!r}"
        if len(first) < 3:  # short codes often differ by case alone
            raise DpolyError(
                f"The {both}. Are they one value? Give --letter-case merge or --letter-case keep."
            )
        warnings.warn(f"The {both}, read as one value. --letter-case keep tells them apart.", stacklevel=1)
    return tuple(max(sorted(found), key=found.__getitem__) for _, found in sorted(spellings.items()))


class Lookup:
    """A value's index among the categories, or -1. A number matches however it is written, as 2 does 2.0."""

    def __init__(self, categories: Sequence[str], letter_case: str | None) -> None:
        self._exact = {category: i for i, category in enumerate(categories)}
        self._folded = (
            {} if letter_case == "keep" else {tidy(c).casefold(): i for c, i in self._exact.items()}
        )
        self._numbers = {_exact_number(category): i for category, i in self._exact.items()}
        self._numbers.pop(None, None)

    def __call__(self, value: str) -> int:
        found = self._exact.get(value := tidy(value), self._folded.get(value.casefold()))
        return self._numbers.get(_exact_number(value), -1) if found is None else found


def _exact_number(text: str) -> float | None:
    """None also for a number with more digits than float64 tells apart."""
    number = parse(text, None)
    return number if number is not None and abs(number) < 2**53 else None


def holds_dates(counts: Counter[str]) -> bool:
    return 2 * sum(map(looks_like_date, counts)) > len(counts)
