"""Declaring an option once.

A settings class has a field for each option. The option's check, its flag on the command line, the
estimators' parameter, their documentation and the key in saved files all follow from that field. This
module imports no heavy library, because `dpoly --help` reads the declarations.
"""

import math
import numbers
from collections.abc import Mapping, Sized
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from dpoly.errors import DpolyError, check_number


@dataclass(frozen=True)
class Number:
    """A number from `low` to `high`, or one of `words`."""

    low: float
    high: float = math.inf
    whole: bool = False
    words: tuple[Any, ...] = ()

    def check(self, name: str, value: Any) -> None:
        kind = numbers.Integral if self.whole else numbers.Real
        check_number(name, value, kind, self.low, self.high, self.words)

    def __str__(self) -> str:
        return " or ".join(["int" if self.whole else "float", *map(repr, self.words)])


class OneOf:
    def __init__(self, *values: Any) -> None:
        self.values = values

    def check(self, name: str, value: Any) -> None:
        if value not in self.values:
            raise DpolyError(f"{name} must be one of {', '.join(map(repr, self.values))}, not {value!r}.")

    def __str__(self) -> str:
        return f"{{{', '.join(map(repr, self.values))}}}"


class Name:
    """A name from a registry, which checks it when it is looked up."""

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, str | None):
            raise DpolyError(f"{name} must be a name, not {value!r}.")

    def __str__(self) -> str:
        return "str"


class ColumnName:
    """None, or a column's name or position."""

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, str | numbers.Integral | None) or isinstance(value, bool):
            raise DpolyError(f"{name} must be the name of a column, not {value!r}.")

    def __str__(self) -> str:
        return "str, int or None"


class Shares:
    """None, a number between 0 and 1, or several that rise."""

    def check(self, name: str, value: Any) -> None:
        values = (
            ()
            if value is None
            else [value]
            if isinstance(value, str) or not hasattr(value, "__len__")
            else value
        )
        for each in values:
            if not isinstance(each, numbers.Real) or not 0 < float(each) < 1:
                raise DpolyError(f"{name} must lie between 0 and 1, as 0.9 does, and is {each!r}.")
        if value is not None and (not len(values) or list(values) != sorted(set(values))):
            raise DpolyError(f"{name} must be one number or several in rising order, not {value!r}.")

    def __str__(self) -> str:
        return "float, list of floats or None"


class LabelWeights:
    def check(self, name: str, value: Any) -> None:
        if not (value in (None, "balanced") or isinstance(value, Mapping)):
            raise DpolyError(f"{name} must be 'balanced' or a weight by label, not {value!r}.")

    def __str__(self) -> str:
        return "dict, 'balanced' or None"


@dataclass(frozen=True)
class ByName:
    """None, or a dictionary with such a number for each name."""

    number: Number

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, Mapping | None):
            raise DpolyError(f"{name} must be a dictionary from names to numbers, not {value!r}.")
        for key, number in (value or {}).items():
            self.number.check(f"{name}[{key!r}]", number)

    def __str__(self) -> str:
        return "dict or None"


Accepts = Number | OneOf | Name | ColumnName | Shares | LabelWeights | ByName


@dataclass(frozen=True)
class Option:
    """`flag` and `parameter` replace the field's name on the command line and in the estimators.

    `tasks` names the tasks whose estimators take the option, where not all do. `defaults` gives an
    estimator's default by its task, where that differs from the field's.
    """

    default: Any
    accepts: Accepts
    help: str
    flag: str | None = None
    parameter: str | None = None
    tasks: tuple[str, ...] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)


def option(default: Any, accepts: Accepts, help: str, **more: Any) -> Any:
    """A dataclass field that declares an `Option`."""
    return field(default=default, metadata={"option": Option(default, accepts, help, **more)})


def seed_option(**more: Any) -> Any:
    return option(
        0, Number(0, 2**63 - 1, whole=True), "Seeds every random choice.", parameter="random_state", **more
    )


@dataclass(frozen=True)
class Options:
    """The base of a settings class. Each value is checked when the settings are made."""

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            declared.accepts.check(name, getattr(self, name))

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls)}

    def parameters(self) -> dict[str, Any]:
        """The values for JSON. A mapping becomes a list of pairs, so that its keys keep their types."""

        def plain(value: Any) -> Any:
            if isinstance(value, Mapping):
                return [list(pair) for pair in value.items()]
            return list(value) if isinstance(value, Sized) and not isinstance(value, str) else value  # type: ignore[call-overload]

        return {name: plain(value) for name, value in asdict(self).items()}
