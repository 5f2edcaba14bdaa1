"""Finding numbers such as -999, which stand for a gap and would otherwise be trained on as amounts."""

import re

import numpy as np

from dpoly.linalg.krylov import Floats

_NINES = re.compile(r"-?99+(\.9+)?")
OTHER_VALUES = 5  # With fewer other values than this, nothing shows that a number stands apart.


def sentinels(values: Floats, low: float, high: float) -> tuple[float, ...]:
    """Those ends of a column's range that are written in nines and stand apart from the sampled `values`.

    An end stands apart if it is further from the others than their range is wide, or is the only negative value.
    """
    suspects = [
        end for end in (low, high) if _NINES.fullmatch(f"{end:.15g}") or _NINES.fullmatch(f"{end:.6g}")
    ]
    if (
        not suspects
        or len(others := np.unique(values[~np.isin(values, suspects) & ~np.isnan(values)])) < OTHER_VALUES
    ):
        return ()
    first, last = others[0], others[-1]
    return tuple(
        float(end) for end in suspects if max(first - end, end - last) > last - first or end < 0 <= first
    )
