"""Finding numbers such as -999, which stand for a gap and would otherwise be trained on as amounts."""

import re

import numpy as np

from dpoly.linalg.krylov import Floats

_NINES = re.compile(r"-?99+(\.9+)?")
OTHER_VALUES = 5  # With fewer other values than this, nothing shows that a number stands apart.
GROSS_RANGES = (
    100  # Any number that is further from the others than this many times their range is a sentinel.
)


def may_have_sentinels(low: Floats, high: Floats) -> bool:
    """Whether the ranges of columns that were loaded without a look at them are worth one."""
    nines = 10.0 ** np.arange(2, 10) - 1
    return bool(np.isin(-low, nines).any() or np.isin(high, nines[2:]).any())


def sentinels(values: Floats, low: float, high: float) -> tuple[float, ...]:
    """Those ends of a column's range that stand apart from the other sampled `values`.

    An end that is written in nines does so if it is further from them than their range is wide, or is the only
    negative value.
    """
    others = values[(values > low) & (values < high)]
    if len(np.unique(others[:: len(others) // 1000 + 1])) < OTHER_VALUES:
        return ()
    first, last, found = others.min(), others.max(), []
    for end in (low, high):
        ranges = max(first - end, end - last) / (last - first)
        in_nines = _NINES.fullmatch(f"{end:.15g}") or _NINES.fullmatch(f"{end:.6g}")
        found += [float(end)] * bool(ranges > GROSS_RANGES or in_nines and (ranges > 1 or end < 0 <= first))
    return tuple(found)
