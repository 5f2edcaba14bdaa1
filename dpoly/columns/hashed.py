"""Columns whose values are hashed into a fixed number of buckets (the hashing trick), and so need no vocabulary."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.base import Column, Hints
from dpoly.columns.coded import Coded
from dpoly.columns.profile import Profile
from dpoly.columns.text import among, tidy
from dpoly.errors import DpolyError

BUCKETS = 2**18


@dataclass(frozen=True)
class Hashed(Coded):
    """A column whose cells are hashed into `buckets` buckets.

    The bucket is the unsigned MurmurHash3 (seed 0) of the UTF-8 text, normalised by `tidy`, modulo `buckets`.
    In a store, `used` is None and the code is the bucket. In a model, `used` lists the buckets that occurred
    in the training rows, and the code is an index into that list.
    """

    kind = "hashed"

    buckets: int = BUCKETS
    used: tuple[int, ...] | None = None
    lower_case: bool = False

    @classmethod
    def of(cls, name: str, profile: Profile, hints: Hints) -> Self:
        return cls(
            name, hints.missing, buckets=hints.buckets or BUCKETS, lower_case=hints.letter_case == "merge"
        )

    def following(self, profile: Profile, hints: Hints) -> Self:
        return replace(super().following(profile, hints), used=None)

    def extended(self, given: Column) -> Self:
        return replace(self, used=None)

    def fitted(self, counts: Any, hints: Hints) -> Self:
        return replace(self, used=tuple(self._kept[counts[: self.size] > 0].tolist()))

    @property
    def size(self) -> int:
        return self.buckets if self.used is None else len(self.used)

    @property
    def has_many_values(self) -> bool:
        return True

    @property
    def _kept(self) -> Any:
        return np.arange(self.buckets) if self.used is None else np.array(self.used, np.intp)

    def names(self) -> list[str]:
        return [f"(bucket {i})" for i in self._kept]

    def __str__(self) -> str:
        return f"hashed into {self.buckets:,} buckets"

    def codes(self, texts: pa.Array) -> Any:
        from sklearn.utils import murmurhash3_32

        words = (pc.utf8_lower(tidy(texts)) if self.lower_case else tidy(texts)).to_pylist()
        buckets = np.array([murmurhash3_32(word, positive=True) for word in words], np.int64) % self.buckets
        return np.where(among(texts, self.markers), np.nan, self._of_buckets(buckets))

    def _of_buckets(self, buckets: Any) -> Any:
        """The code of each bucket number, which is `size` for a bucket that did not occur in training."""
        if self.used is None:
            return buckets
        places = np.searchsorted(kept := self._kept, buckets)
        return np.where(np.append(kept, -1)[places] == buckets, places, self.size)

    def recoding(self, wanted: Column) -> Any:
        if not isinstance(wanted, Hashed) or (wanted.buckets, wanted.lower_case) != (
            self.buckets,
            self.lower_case,
        ):
            raise DpolyError(
                f"The column {self.name!r} is {self} in the data, and must be: {wanted}. Import the data with --like."
            )
        return np.append(wanted._of_buckets(self._kept), [wanted.size, np.nan]).astype(np.float32)[:, None]

    def onnx_features(self, graph: Any, value: Any) -> str:
        text = value.lowered if self.lower_case else value.tidy
        hashes = graph("MurmurHash3", text, domain="com.microsoft", positive=1, seed=0)
        level = graph("Mod", graph.cast(hashes, np.int64), self.buckets)
        if self.used is not None:
            level = graph.look_up(
                level, dict(zip(self.used, range(self.size), strict=True)) or {-1: 0}, self.size
            )
        gap = graph.look_up(value.tidy, dict.fromkeys(["", *self.markers], self.width), -1)
        return graph("Where", graph("Less", gap, 0), level, gap)
