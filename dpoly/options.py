"""Declaring each option of a fit in one place.

A settings class has one dataclass field for each option. The option's validation, its flag and heading on the
command line, the estimators' parameter, that parameter's documentation and the key in saved files all follow from
the field. This module imports no heavy library, because `dpoly --help` reads the declarations.

The classes from `Number` to `ByName` each describe the values that an option accepts. Their `check` raises a
`DpolyError` for any other value, and their `str` is the type that the estimators' docstrings show.
"""

import itertools
import math
import numbers
from collections.abc import Collection, Mapping, Sized
from dataclasses import asdict, dataclass, field, fields
from enum import Enum
from typing import Any

from dpoly.errors import DpolyError, check_number


class Section(Enum):
    """The headings under which a command's `--help` lists its options, in the order in which they are shown."""

    COMMON = "Common options"
    OBJECTS = "Objects and their boxes"
    ONNX = "ONNX graphs"
    SQL = "SQL queries"
    TEST_SPLIT = "Test split"
    ROLES = "Roles of the columns"
    OFFSET = "Offset"
    MODEL = "Model"
    LOSS = "Loss"
    PENALTIES = "Regularisation"
    VALIDATION = "Validation"
    CONSTRAINTS = "Constraints"
    RESUMING = "Checkpoints and warm starts"
    PARSING = "Reading files"
    ENCODING = "Turning columns into features"
    CLUSTER = "Where to compute"
    SOLVER = "Solver (advanced)"
    MESSAGES = "Progress and messages"


@dataclass(frozen=True)
class Number:
    """Accepts a number from `low` to `high`, which must be an integer if `whole`, or one of `words`, such as "auto"."""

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
    """Accepts only the listed values."""

    def __init__(self, *values: Any) -> None:
        self.values = values

    def check(self, name: str, value: Any) -> None:
        if value not in self.values:
            raise DpolyError(f"{name} must be one of {', '.join(map(repr, self.values))}, not {value!r}.")

    def __str__(self) -> str:
        return " or ".join(map(repr, self.values))


class Name:
    """Accepts None or any string. The registry in which the name is later looked up refuses an unknown one.

    `known` lists the names that shell completion offers.
    """

    def __init__(self, *known: str) -> None:
        self.known = known

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, str | None):
            raise DpolyError(f"{name} must be a name, not {value!r}.")

    def __str__(self) -> str:
        return "str"


class ColumnName:
    """Accepts None, or a column's name or position."""

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, str | numbers.Integral | None) or isinstance(value, bool):
            raise DpolyError(f"{name} must be the name of a column, not {value!r}.")

    def __str__(self) -> str:
        return "str, int or None"


class Fractions:
    """Accepts None, a fraction strictly between 0 and 1, or a strictly increasing list of such fractions."""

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


class Signs:
    """Accepts monotonic constraints, in which 1 means increasing, -1 decreasing and 0 unconstrained.

    The value is None, a dictionary with a sign for some columns, or a list with a sign for every column.
    """

    @staticmethod
    def entries(value: Any) -> list[tuple[Any, Any]]:
        """A (column name or position, sign) pair for each entry. A pandas Series is read as a dictionary."""
        return list(() if value is None else value.items() if hasattr(value, "items") else enumerate(value))

    def check(self, name: str, value: Any) -> None:
        if value is not None and (isinstance(value, str) or not isinstance(value, Sized)):
            raise DpolyError(f"{name} must be a dictionary such as {{'age': 1}}, not {value!r}.")
        for column, sign in self.entries(value):
            if not isinstance(sign, numbers.Real) or sign not in (1, -1, 0):
                raise DpolyError(
                    f"{name}[{column!r}] must be 1 to increase, -1 to decrease or 0, not {sign!r}."
                )

    def __str__(self) -> str:
        return "dict, list or None"


class Groups:
    """Accepts interaction constraints: None, "no_interactions", "pairwise", or a list of lists of columns."""

    def check(self, name: str, value: Any) -> None:
        def is_list(each: Any) -> bool:
            return isinstance(each, Collection) and not isinstance(each, str | Mapping)

        is_word = isinstance(value, str) and value in ("no_interactions", "pairwise")
        if not (value is None or is_word or is_list(value) and all(map(is_list, value))):
            raise DpolyError(
                f"{name} must be a list of pairs of columns, such as [['age', 'sex']], not {value!r}."
            )

    def __str__(self) -> str:
        return "list of lists or None"


class Edges:
    """Accepts None, or a dictionary from columns to strictly increasing lists of band edges."""

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, Mapping | None):
            raise DpolyError(f"{name} must be a dictionary such as {{'age': [25, 40]}}, not {value!r}.")
        for column, edges in (value or {}).items():
            is_list = isinstance(edges, Collection) and len(edges)
            if not is_list or not all(
                isinstance(edge, numbers.Real) and math.isfinite(edge) for edge in edges
            ):
                raise DpolyError(
                    f"The bands of {column!r} must be a list of one or more finite numbers, not {edges!r}."
                )
            for low, high in (pair for pair in itertools.pairwise(edges) if pair[0] >= pair[1]):
                raise DpolyError(f"The bands of {column!r} must rise, and {high:g} comes after {low:g}.")

    def __str__(self) -> str:
        return "dict or None"


class LabelWeights:
    """Accepts None, "balanced", or a dictionary from class labels to weights."""

    def check(self, name: str, value: Any) -> None:
        if not (value in (None, "balanced") or isinstance(value, Mapping)):
            raise DpolyError(f"{name} must be 'balanced' or a weight by label, not {value!r}.")

    def __str__(self) -> str:
        return "dict, 'balanced' or None"


@dataclass(frozen=True)
class ByName:
    """Accepts None, or a dictionary from names to values that `number` accepts."""

    number: Number

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, Mapping | None):
            raise DpolyError(f"{name} must be a dictionary from names to numbers, not {value!r}.")
        for key, number in (value or {}).items():
            self.number.check(f"{name}[{key!r}]", number)

    def __str__(self) -> str:
        return "dict or None"


Accepts = Number | OneOf | Name | ColumnName | Fractions | Signs | Groups | Edges | LabelWeights | ByName


@dataclass(frozen=True)
class Option:
    """The declaration of one option.

    `help` is shown both by `--help` and in the estimators' docstrings, so it must make sense in both. `section` is
    the heading under which `--help` lists the option.

    `flag` replaces the field's name on the command line, and `parameter` replaces it in the estimators. If `flag` is
    the empty string, no flag is generated, and the command declares its own flags for the option.

    `tasks` names the tasks whose estimators take the option: None means all, and an empty tuple means none.
    `defaults` maps a task to its estimator's default, where that differs from `default`.
    """

    default: Any
    accepts: Accepts
    help: str
    flag: str | None = None
    parameter: str | None = None
    tasks: tuple[str, ...] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    section: Section = Section.MODEL


def option(default: Any, accepts: Accepts, help: str, **more: Any) -> Any:
    """A dataclass field that declares an `Option`."""
    return field(default=default, metadata={"option": Option(default, accepts, help, **more)})


def seed_option(**more: Any) -> Any:
    """The field for the random seed, which is --seed on the command line and `random_state` in the estimators."""
    return option(
        0,
        Number(0, 2**63 - 1, whole=True),
        "This number seeds every random choice of the fit.",
        parameter="random_state",
        section=Section.COMMON,
        **more,
    )


@dataclass(frozen=True)
class Options:
    """The base of a settings class. Each value is checked against its declaration on construction."""

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            declared.accepts.check(name, getattr(self, name))

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Each option's declaration, by the name of its field."""
        return {each.name: each.metadata["option"] for each in fields(cls)}

    def parameters(self) -> dict[str, Any]:
        """The settings in a form for JSON. A mapping becomes a list of pairs, because JSON's keys must be strings."""

        def plain(value: Any) -> Any:
            value = value.items() if isinstance(value, Mapping) else value
            return (
                list(map(plain, value))
                if isinstance(value, Collection) and not isinstance(value, str)
                else value
            )

        return {name: plain(value) for name, value in asdict(self).items()}

    @classmethod
    def given_by(cls, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments from a saved `parameters()`. Unknown keys are dropped, and mappings restored."""
        declared = cls.declared()
        return {
            name: dict(value)
            if isinstance(value, list) and isinstance(declared[name].accepts, LabelWeights | Signs | Edges)
            else value
            for name, value in parameters.items()
            if name in declared
        }
