"""Finding numbers such as -999, which stand for a gap and would otherwise be trained on as amounts."""

import re

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.prepass.amounts import ROWS_PER_GROSS

OTHER_VALUES = 5  # With fewer other values than this, nothing shows that a number stands apart.
# A number stands apart if its distance from the others exceeds their range by a factor. Negative nines are hardly
# ever amounts, while positive ones are often prices. A frequent number, such as 0 among years, may have a meaning.
NEGATIVE_NINES, POSITIVE_NINES, RARE_NUMBER, FREQUENT_NUMBER = 1, 10, 100, 10_000
_NINES = re.compile(r"-?99+(\.9+)?")


def may_have_sentinels(low: Floats, high: Floats) -> bool:
    """Whether the ranges of columns that were loaded without a look at them are worth one."""
    nines = 10.0 ** np.arange(2, 10) - 1
    return bool(np.isin(-low, nines).any() or np.isin(high, nines[2:]).any())


def sentinels(values: Floats, low: float, high: float) -> tuple[float, ...]:
    """Those ends of a column's range that stand apart from the other sampled `values`, and any that then do."""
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
    """`first` and `last` are the range of the other values."""
    ranges = max(first - end, end - last) / (last - first)
    if _NINES.fullmatch(f"{end:.15g}") or _NINES.fullmatch(f"{end:.6g}"):
        return ranges > POSITIVE_NINES if end > 0 else ranges > NEGATIVE_NINES or first >= 0
    return ranges > (RARE_NUMBER if is_rare else FREQUENT_NUMBER)
