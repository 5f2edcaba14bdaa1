"""Rounding arrays so that they make short JSON."""

from typing import Any

import numpy as np


@np.errstate(all="ignore")
def rounded(values: Any, digits: int = 4) -> Any:
    """The values as nested lists, to `digits` significant digits, with None for NaN and infinity.

    Where the range along the last axis is smaller than a value, the digits are counted from that range. So
    values that vary little around a large mean still differ after rounding.
    """
    values = np.asarray(values, np.float64)
    known = np.where(np.isfinite(values), values, np.nan)
    ranges = np.fmax.reduce(known, -1, keepdims=True) - np.fmin.reduce(known, -1, keepdims=True)
    sizes = np.minimum(np.abs(known), np.where(ranges > 0, ranges, np.inf))
    powers = np.clip(digits - 1 - np.floor(np.log10(sizes)), -300, 300)
    factors = 10.0 ** np.abs(powers)
    short = np.where(powers > 0, np.round(known * factors) / factors, np.round(known / factors) * factors)
    return np.where(np.isfinite(short), short, np.array(None)).tolist()
