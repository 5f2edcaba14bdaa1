"""The serialised form in which a `Round` or a `Deal`, with its arguments, is sent to the workers.

Weights of sparse features are kept outside the pickle, so that each worker can be sent only those that it
needs.
"""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from dpoly.blocks.block import Block
from dpoly.blocks.compact import FeatureWeights, saves_traffic
from dpoly.engine.deal import Deal
from dpoly.engine.share import Round


@dataclass(frozen=True)
class Parcel:
    """A pickled `Round` or `Deal`. Its `FeatureWeights` are held in `weights`, and pickled only as indices."""

    pickled: bytes
    weights: tuple[FeatureWeights, ...]

    @classmethod
    def of(cls, this: Round | Deal) -> "Parcel":
        weights: list[FeatureWeights] = []

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, FeatureWeights):
                    return None
                weights.append(value)
                return len(weights) - 1

        Pickler(file := io.BytesIO()).dump(this)
        return cls(file.getvalue(), tuple(weights))

    def __sizeof__(self) -> int:
        return len(self.pickled) + sum(each.values.nbytes for each in self.weights)

    def opened(self) -> Any:
        """Unpickle and return the `Round` or `Deal`, with its feature weights put back in place."""
        weights = self.weights

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> FeatureWeights:
                return weights[number]

        return Unpickler(io.BytesIO(self.pickled)).load()

    def cut_to(self, used: NDArray[np.uint8] | None) -> "Parcel":
        """Return a parcel with only the weights of the features in `used`, a bit mask from `features_of`.

        The parcel is returned unchanged if `used` is None, or if the smaller parcel would save too little
        traffic.
        """
        if used is None:
            return self
        columns = np.flatnonzero(np.unpackbits(used)).astype(np.int32)
        if not saves_traffic(columns, len(self.weights[0].values)):
            return self
        return replace(self, weights=tuple(each.of_columns(columns) for each in self.weights))


def features_of(blocks: Sequence[Block]) -> NDArray[np.uint8]:
    """Return a packed bit mask with a 1 for each feature that any of the sparse `blocks` uses.

    A block that is only partly in memory still lists the columns of all its rows, so the mask covers those
    too.
    """
    used = np.zeros(blocks[0].width, bool)
    for block in blocks:
        used[block.columns] = True
    return np.packbits(used)
