"""dpoly's exceptions. Most report a problem that the user can fix, and their messages name the cause and remedy."""

import importlib
import numbers
from types import ModuleType
from typing import Any


class DpolyError(ValueError):
    """The input, the settings or the environment do not allow the requested operation."""


class ClusterError(DpolyError):
    """The cluster cannot run the job, or has stopped answering."""


class OutOfTime(Exception):
    """`max_seconds` has passed. A fit catches this, and ends with its best model so far."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DpolyError(
            f"This needs {module}, which cannot be imported ({error}). Install dpoly with its "
            f"'{extra}' extra: pip install '.[{extra}]' in a clone."
        ) from error


def check_number(
    name: str, value: Any, kind: type, low: float, high: float, words: tuple[Any, ...] = ()
) -> None:
    """Raise an error unless the setting `name` is a number of type `kind` in [low, high], or one of `words`."""
    if value in words or isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high:  # type: ignore[operator]
        return
    what = "a whole number" if kind is numbers.Integral else "a number"
    limits = f"from {low:g} to {high:g}" if high < 1e9 else f"of at least {low:g}"
    raise DpolyError(
        f"{name} must be {''.join(f'{word!r} or ' for word in words)}{what} {limits}, not {value!r}."
    )


class Overflow(DpolyError):
    """The objective or its gradient became infinite or NaN during a fit."""

    def __str__(self) -> str:
        return (
            "The objective or its gradient is not a finite number, because the arithmetic overflowed. Leave "
            "whitening on, use float64, or rescale the features, the targets and the weights."
        )


class StorageError(DpolyError):
    """The data cannot be read where it is stored."""


class Misjudged(DpolyError):
    """An import made a guess about `subject` from the first rows, and later rows contradict the guess.

    The import catches this error and starts again without guessing. If it had made no such guess, the error
    reaches the user like any other.
    """

    def __init__(self, message: str, subject: str) -> None:
        super().__init__(message, subject)
        self.subject = subject

    def __str__(self) -> str:
        return self.args[0]


class UnexpectedGap(DpolyError):
    """Features that were loaded without a prior scan contain a missing value.

    The fit must then first compute the values with which to fill missing ones.
    """
