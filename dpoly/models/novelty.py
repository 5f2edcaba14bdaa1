"""Counting, by column, how new rows differ from the training rows."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.models.model import Model
from dpoly.models.network import Array


@dataclass
class Novelty:
    """Counts of the unusual values in new rows, by column name. The counts of several blocks can be added with `+=`.

    `unseen` counts categories that the model does not know, and `outside` numbers outside the training range. `far`
    counts numbers whose distance from that range is greater than the range's width.

    `bins` holds the rows' counts in the bins of the model's `TrainingProfile`, by column position, if they were
    requested.
    """

    unseen: Counter[str] = field(default_factory=Counter)
    outside: Counter[str] = field(default_factory=Counter)
    far: Counter[str] = field(default_factory=Counter)
    bins: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, X: Array, binned: bool) -> "Novelty":
        """Count the unusual values in the rows X. With `binned`, also count the rows in the drift histograms' bins."""
        found, schema = cls(), model.schema
        found.bins = model.profile.counts(schema, X) if binned and model.profile else {}
        numbers, coded = schema.separated(X)
        for column, values in zip((c for c in schema.columns or () if c.is_coded), coded, strict=True):
            found.unseen[column.name] = int(column.counts(values)[0, -2])  # type: ignore[attr-defined]
        if model.ranges is None:
            return found
        low, high = model.ranges
        for counts, margin in ((found.outside, 0), (found.far, np.where(high > low, high - low, np.inf))):
            rows, places = _beyond(numbers, low - margin, high + margin)
            if not len(rows):
                break
            owners = [column for column in schema.columns or () if not column.is_coded]
            numbered = (
                np.repeat(np.arange(len(owners)), [c.width for c in owners])[places] if owners else places
            )
            for j, count in Counter((np.unique(numbered * X.shape[0] + rows) // X.shape[0]).tolist()).items():
                counts[owners[j].name if owners else f"x{j}"] = count
        return found

    def __iadd__(self, other: "Novelty") -> "Novelty":
        self.unseen, self.outside = self.unseen + other.unseen, self.outside + other.outside
        self.far += other.far
        self.bins = {j: counts + self.bins.get(j, 0) for j, counts in other.bins.items()}
        return self

    def columns(self, model: Model) -> list[dict[str, Any]]:
        """Return a dictionary of drift figures for each column that has a histogram, with the highest `psi` first."""
        found: list[dict[str, Any]] = []
        for j, counts in self.bins.items():
            name, (index, moved) = model.schema.all_columns[j].name, model.profile.shift(j, counts)  # type: ignore[union-attr]
            counted = {
                "gaps": int(counts[-1]),
                "unseen": self.unseen[name],
                "out_of_range": self.outside[name],
            }
            found.append({"column": name, "psi": index, **counted, "moved": moved})
        return sorted(found, key=lambda each: -each["psi"])

    def summary(self, model: Model) -> dict[str, Any]:
        """Return the entries `unseen_values`, `out_of_range` and `drift` of a command's result.

        Each lists at most the 100 most affected columns. `drift` is None if the model has no training
        profile.
        """
        found = {"unseen_values": +self.unseen, "out_of_range": self.outside}
        moved = [each for each in self.columns(model) if each.pop("moved")][:100] if model.profile else None
        return {key: dict(counts.most_common(100)) for key, counts in found.items() if counts} | {
            "drift": moved
        }

    def warn(self) -> None:
        """Warn of unseen categories and of numbers far outside the training range, naming up to five columns
        for each.
        """
        for counts, what in (
            (+self.unseen, "Values that training never saw, or saw too rarely, have no feature of their own"),
            (self.far, "Values lie far outside the training range, where the model has no evidence"),
        ):
            if counts:
                listed = ", ".join(f"{count:,} in {name!r}" for name, count in counts.most_common(5))
                warnings.warn(f"{what}: {listed}{' and more' * (len(counts) > 5)}.", stacklevel=2)


def _beyond(numbers: Array, low: Any, high: Any) -> tuple[Any, Any]:
    """Return the row indices and the column indices of the values that are below `low` or above `high`."""
    if not scipy.sparse.issparse(numbers):
        return np.nonzero((numbers < low) | (numbers > high))  # type: ignore[return-value]
    cells = numbers.tocoo()
    beyond = (cells.data < low[cells.col]) | (cells.data > high[cells.col])
    return cells.row[beyond].astype(np.int64), cells.col[beyond].astype(np.int64)
