"""Find sentinels: numbers such as -999 that stand for a missing value, and must not be treated as quantities."""

import re

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.prepass.amounts import ROWS_PER_GROSS

# A column needs at least this many distinct values between its extremes for an extreme to be judged a
# sentinel.
OTHER_VALUES = 5
# A column's minimum or maximum is a sentinel if its distance from the other values exceeds this multiple of
# their range. The multiple depends on the number. Negative nines such as -999 are hardly ever real, while
# positive nines are often prices. Any other number must be much further out, especially a frequent one, such
# as 0 among years, which may have a meaning.
NEGATIVE_NINES, POSITIVE_NINES, RARE_NUMBER, FREQUENT_NUMBER = 1, 10, 100, 10_000
_NINES = re.compile(r"-?99+(\.9+)?")


def may_have_sentinels(low: Floats, high: Floats) -> bool:
    """Return whether some column's minimum or maximum is a run of nines, such as -99 or 9999.

    This is a cheap test of whether features that were loaded without a scan should be scanned for sentinels.
    """
    nines = 10.0 ** np.arange(2, 10) - 1
    return bool(np.isin(-low, nines).any() or np.isin(high, nines[2:]).any())


def sentinels(values: Floats, low: float, high: float) -> tuple[float, ...]:
    """Return the sentinels of a column, given a sample of its `values` and its exact range `low` to `high`.

    Only the two extremes are tested. When one is a sentinel, it is set aside and the test is repeated on the
    rest.
    """
    others = values[(values > low) & (values < high)]
    if len(np.unique(others[:: len(others) // 1000 + 1])) < OTHER_VALUES:
        return ()
    first, last, few = others.min(), others.max(), max(len(values) // ROWS_PER_GROSS, 1)
    found = tuple(
        float(end) for end in (low, high) if _stands_apart(end, first, last, np.sum(values == end) <= few)
    )
    if not found:
        return ()
    return found + sentinels(values, first if low in found else low, last if high in found else high)


def _stands_apart(end: float, first: float, last: float, is_rare: bool) -> bool:
    """Return whether the extreme value `end` is a sentinel, given that the other values lie from `first` to `last`."""
    ranges = max(first - end, end - last) / (last - first)
    if _NINES.fullmatch(f"{end:.15g}") or _NINES.fullmatch(f"{end:.6g}"):
        return ranges > POSITIVE_NINES if end > 0 else ranges > NEGATIVE_NINES or first >= 0
    return ranges > (RARE_NUMBER if is_rare else FREQUENT_NUMBER)
