"""Whether the targets are classes or amounts, where the user has not said."""

import re

import numpy as np

from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.prepass.survey import Survey

MOST_CLASSES = 20  # Whole numbers with more values than this are amounts.
CLEAR_COUNTS = 5  # With fewer values than this, counts cannot be told from classes of falling size.
THIN_TAIL = 0.1  # The highest of a count's values is less frequent than this share of its most frequent one.
_NAMED_AS_CLASS = re.compile(r"(?i)class|label|categor|type|kind|group|state|status")


def guessed_task(found: Survey, schema: Schema, refuse_doubt: bool = False) -> str:
    """Text is classes, and so are a few whole numbers, unless they rise to one peak and thin out as counts do."""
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
    assert found.labels is not None
    rows = np.array([found.labels[label] for label in labels]) * found.rows / found.weight
    peak, steps = int(rows.argmax()), np.diff(rows) / np.sqrt(rows[1:] + rows[:-1])
    # A step may go astray by three standard errors.
    one_peak = (steps[:peak] > -3).all() and (steps[peak:] < 3).all()
    return bool(
        labels[0] >= 0 and labels[1] - labels[0] == 1 and one_peak and rows[-1] < THIN_TAIL * rows[peak]
    )
