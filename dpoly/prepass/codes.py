"""Decide whether a column of whole numbers holds codes, such as user ids or ZIP codes, or quantities.

For a quantity, rows with neighbouring values resemble each other. For codes, rows with the same value
resemble each other, but rows with neighbouring values do not.
"""

import re

import numpy as np

from dpoly.columns.identifier import ID_ROWS
from dpoly.linalg.krylov import Floats

_NAMED_AS_CODE = re.compile(
    r"(?i:(^|[\W_])(id|zip|zipcode|postcode|sku)$|^(user|item)$|[\W_]code$)|[a-z]I[dD]$"
)
_NAMED_AS_COUNTER = re.compile(r"(?i)row[\W_]?(names?|no|num|number)?|index|unnamed: 0|no\.?|#")
# The statistical test for codes needs at least this many rows per distinct value on average, to measure how
# alike the rows with one value are.
ROWS_PER_VALUE = 4
# A column that is named like a code is still treated as a quantity if its rank correlation with the target
# exceeds this in magnitude.
TREND = 0.7
# For a column to hold codes, its value must explain at least this fraction of the variance of the target or
# of some other column.
SHARED_VARIANCE = 0.2
# For a column to hold codes, the covariance between rows with neighbouring values must be below this fraction
# of the covariance between rows with the same value.
NEIGHBOURS_SHARE = 0.25


@np.errstate(invalid="ignore", divide="ignore")
def holds_codes(name: str, values: Floats, responses: Floats, knots: int) -> bool:
    """Return whether a numeric column holds codes, and so should be treated as categorical.

    `values` is a sample of the column. `responses`, with shape (variables, rows), holds the ranks of the
    target and of other columns in the same rows.

    A column with at most `knots` distinct values is judged by its name alone, because its curve can give each
    value a separate effect anyway.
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
        # The column is a row number or a unique id. It is not tested for a trend, because it would correlate
        # with the target in any file that is sorted by the target.
        return True
    if _NAMED_AS_CODE.search(name):
        return (
            len(starts) > 2 and not abs(np.corrcoef(np.arange(len(order)), responses[0, order])[0, 1]) > TREND
        )
    if not knots < len(starts) <= len(values) / ROWS_PER_VALUE:
        return False
    centred = responses[:, order] - responses[:, order].mean(axis=1, keepdims=True)
    centred /= centred.std(axis=1, keepdims=True) + 1e-300
    # `same` and `neighbours` are mean products of standardised responses, over pairs of rows with the same
    # value and with neighbouring values. Each distinct value counts once, however frequent it is.
    counts = np.diff(starts, append=len(values))
    sums, squares = (np.add.reduceat(each, starts, axis=1) for each in (centred, centred**2))
    repeated = counts > 1
    same = np.mean((sums**2 - squares)[:, repeated] / (counts * (counts - 1))[repeated], axis=1)
    means = sums / counts
    neighbours, any_two = np.mean(means[:, 1:] * means[:, :-1], axis=1), means.mean(axis=1) ** 2
    shared = (same - any_two).max()
    noise = 3 / np.sqrt(repeated.sum())
    return bool(shared > SHARED_VARIANCE + noise and (neighbours - any_two).max() < NEIGHBOURS_SHARE * shared)
