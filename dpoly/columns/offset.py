"""A column that holds a known part of each row's raw prediction."""

from dataclasses import dataclass
from typing import Any

from dpoly.columns.base import Hints
from dpoly.columns.number import Number
from dpoly.columns.profile import Profile


@dataclass(frozen=True)
class Offset(Number):
    """It is read as a number, and has no feature. A model adds its value to the function's output."""

    kind = "offset"
    is_plain = False

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        return False

    @property
    def width(self) -> int:
        return 0

    def labels(self) -> list[str]:
        return []

    def __str__(self) -> str:
        return self.kind

    def features(self, values: Any) -> Any:
        return values[:, :0]
