"""The labels of a container's columns, which may be of any type.

Text labels are names, and a model needs them all. Other labels, and the 0, 1, 2, ... that tools give to columns
without any, are matched where both sides have the same, and otherwise yield to positions.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema, match_names


def label_texts(labels: Sequence[Any]) -> list[str]:
    """One text for each label, which is the same for 2 and 2.0, and for a time of any type."""

    def text(label: Any) -> str:
        if isinstance(label, float | np.floating):
            return str(label).removesuffix(".0")
        if isinstance(label, tuple):
            return f"({', '.join(map(text, label))})"
        return str(pd.Timestamp(label) if isinstance(label, np.datetime64) else label)

    return list(map(text, labels))


def label_reading(labels: Sequence[Any]) -> dict[str, Any]:
    """What a schema keeps of labels that are no names."""
    texts = label_texts(labels)
    return {"column_labels": texts} if len(set(texts)) == len(texts) else {}


def labelled_schema(
    width: int, labels: Sequence[Any] | None, targets: tuple[str, ...] | None, reading: dict[str, Any]
) -> Schema:
    """The schema of an array of numbers."""
    if labels is None or not (own := label_reading(labels)):
        return Schema(width, None, targets, reading)
    if all(isinstance(label, str) for label in labels) and not only_count(own["column_labels"]):
        return Schema(width, tuple(map(Column, own["column_labels"])), targets, reading)
    return Schema(width, None, targets, reading | own)


def labels_of(schema: Schema) -> list[str] | None:
    return (
        [column.name for column in schema.columns or ()]
        if schema.is_named
        else schema.reading.get("column_labels")
    )


def label_order(wanted: Schema, given: Sequence[str] | None, given_are_names: bool) -> list[int] | None:
    """The place of each of the schema's columns among the given labels, or None if their positions must do."""
    if (own := labels_of(wanted)) is None or given is None or len(set(given)) < len(given):
        return None
    places = match_names(own, given)
    if None not in places:
        return [place for place in places if place is not None]
    if wanted.is_named != given_are_names or only_count(own) or only_count(given):
        return None
    raise lacking([label for label, place in zip(own, places, strict=True) if place is None])


def lacking(names: Sequence[str]) -> DpolyError:
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return DpolyError(f"The data lacks the column {names[0]!r}{more}, which the model needs.")


def only_count(labels: Sequence[str]) -> bool:
    return all(label == str(i) for i, label in enumerate(labels))
