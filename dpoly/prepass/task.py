"""Guess whether a fit is a classification or a regression, when the user has not said."""

import re

import numpy as np

from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.prepass.survey import Survey

# Whole-number targets with more distinct values than this are treated as a regression.
MOST_CLASSES = 20
# Targets need at least this many distinct values to be recognised as counts. With fewer, they could equally
# be class labels in order of decreasing frequency.
CLEAR_COUNTS = 5
# For targets to look like counts, their highest value must occur less than this fraction as often as their
# most common value.
THIN_TAIL = 0.1
_NAMED_AS_CLASS = re.compile(r"(?i)class|label|categor|type|kind|group|state|status")


def guessed_task(found: Survey, schema: Schema, refuse_doubt: bool = False) -> str:
    """Return "classify" or "regress", judging by the targets.

    Text targets are classes. So are whole numbers with few distinct values, unless they are distributed like
    counts. With `refuse_doubt`, targets that could be either raise an error that asks the user to choose.
    """
    if found.mean is None or schema.reading.get("categorical_target"):
        return "classify"
    labels = sorted(found.labels or ())
    if not labels or len(labels) > MOST_CLASSES or not all(float(label).is_integer() for label in labels):
        return "regress"
    name = (schema.targets or ("y",))[0]
    if len(labels) < 3 or _NAMED_AS_CLASS.search(name) or not _are_counts(found, labels):
        return "classify"
    if len(labels) < CLEAR_COUNTS and refuse_doubt:
        raise DpolyError(
            f"The target {name!r} has the values {', '.join(f'{label:g}' for label in labels)}, which may be counts or "
            "classes. Give --task regress, or --task classify. For counts, --loss poisson also says so."
        )
    return "regress" if len(labels) >= CLEAR_COUNTS else "classify"


def _are_counts(found: Survey, labels: list[float]) -> bool:
    """Return whether the sorted whole-number `labels` look like counts: not negative, with one peak and a thin tail."""
    assert found.labels is not None
    rows = np.array([found.labels[label] for label in labels]) * found.rows / found.weight
    peak, steps = int(rows.argmax()), np.diff(rows) / np.sqrt(rows[1:] + rows[:-1])
    # The frequencies must rise up to the peak and fall after it. A step in the wrong direction of under three
    # standard errors is accepted as noise.
    one_peak = (steps[:peak] > -3).all() and (steps[peak:] < 3).all()
    return bool(
        labels[0] >= 0 and labels[1] - labels[0] == 1 and one_peak and rows[-1] < THIN_TAIL * rows[peak]
    )
