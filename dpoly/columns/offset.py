"""The offset column, which holds a known term that is added to each row's raw prediction, as in a GLM."""

from dataclasses import dataclass
from typing import Any

from dpoly.columns.base import Hints
from dpoly.columns.number import Number
from dpoly.columns.profile import Profile


@dataclass(frozen=True)
class Offset(Number):
    """A column that is parsed as a number but produces no feature. The model adds its value to the raw prediction."""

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
