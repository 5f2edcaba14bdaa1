"""A round or a deal as it travels. Weights of sparse features go beside it, so that they can be cut down."""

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
        weights = self.weights

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> FeatureWeights:
                return weights[number]

        return Unpickler(io.BytesIO(self.pickled)).load()

    def cut_to(self, used: NDArray[np.uint8] | None) -> "Parcel":
        """With only the weights of the features that `features_of` gave, if that saves traffic."""
        if used is None:
            return self
        columns = np.flatnonzero(np.unpackbits(used)).astype(np.int32)
        if not saves_traffic(columns, len(self.weights[0].values)):
            return self
        return replace(self, weights=tuple(each.of_columns(columns) for each in self.weights))


def features_of(blocks: Sequence[Block]) -> NDArray[np.uint8]:
    """A bit for each feature. The part of a block that stays in memory knows the columns of all its rows."""
    used = np.zeros(blocks[0].width, bool)
    for block in blocks:
        used[block.columns] = True
    return np.packbits(used)
