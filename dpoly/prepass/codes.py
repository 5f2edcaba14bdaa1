"""Telling whole numbers that name things, such as users and ZIP codes, from amounts.

Neighbouring amounts go with like rows. Neighbouring codes do not, though rows with one code are alike.
"""

import re

import numpy as np

from dpoly.columns.identifier import ID_ROWS
from dpoly.linalg.krylov import Floats

_NAMED_AS_CODE = re.compile(
    r"(?i:(^|[\W_])(id|zip|zipcode|postcode|sku)$|^(user|item)$|[\W_]code$)|[a-z]I[dD]$"
)
_NAMED_AS_COUNTER = re.compile(r"(?i)row[\W_]?(names?|no|num|number)?|index|unnamed: 0|no\.?|#")
ROWS_PER_VALUE = 4  # Values that are rarer than this on average cannot show what their rows share.
# Numbers whose ranks correlate more than this with the target's are amounts, whatever their name.
TREND = 0.7
SHARED_VARIANCE = 0.2  # Rows with one code share at least this part of the variance of some response.
NEIGHBOURS_SHARE = 0.25  # Neighbouring codes share less than this part of what rows with one code do.


@np.errstate(invalid="ignore", divide="ignore")
def holds_codes(name: str, values: Floats, responses: Floats, knots: int) -> bool:
    """`values` is a sample of the column, and `responses` (others, rows) its target and other columns as ranks.

    A column with no more values than a curve has `knots` gets an effect for each anyway, and is judged by its name.
    """
    if (values > np.floor(values)).any():
        return False
    order = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
    values = values[order]
    if not len(values) or values[0] < -1 or values[-1] >= 2**53:
        return False
    starts = np.flatnonzero(np.diff(values, prepend=-2))
    if len(starts) == len(values) >= ID_ROWS and (
        _NAMED_AS_CODE.search(name) or _NAMED_AS_COUNTER.fullmatch(name)
    ):
        return True  # It numbers the rows, and so follows the target in any file that is sorted by that.
    if _NAMED_AS_CODE.search(name):
        return (
            len(starts) > 2 and not abs(np.corrcoef(np.arange(len(order)), responses[0, order])[0, 1]) > TREND
        )
    if not knots < len(starts) <= len(values) / ROWS_PER_VALUE:
        return False
    centred = responses[:, order] - responses[:, order].mean(axis=1, keepdims=True)
    centred /= centred.std(axis=1, keepdims=True) + 1e-300
    # Both are mean products over pairs of rows, in which each value counts once however frequent it is.
    counts = np.diff(starts, append=len(values))
    sums, squares = (np.add.reduceat(each, starts, axis=1) for each in (centred, centred**2))
    repeated = counts > 1
    same = np.mean((sums**2 - squares)[:, repeated] / (counts * (counts - 1))[repeated], axis=1)
    means = sums / counts
    neighbours, any_two = np.mean(means[:, 1:] * means[:, :-1], axis=1), means.mean(axis=1) ** 2
    shared = (same - any_two).max()
    noise = 3 / np.sqrt(repeated.sum())
    return bool(shared > SHARED_VARIANCE + noise and (neighbours - any_two).max() < NEIGHBOURS_SHARE * shared)
