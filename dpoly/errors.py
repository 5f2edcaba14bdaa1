"""Errors that are the user's to mend. Each message names the cause and the remedy."""

import importlib
import numbers
from types import ModuleType
from typing import Any


class DpolyError(ValueError):
    """The input, the settings or the surroundings do not allow what was asked."""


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
    """Refuse a setting that is neither a number of this kind and range, nor one of `words`."""
    if value in words or isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high:  # type: ignore[operator]
        return
    what = "a whole number" if kind is numbers.Integral else "a number"
    limits = f"from {low:g} to {high:g}" if high < 1e9 else f"of at least {low:g}"
    raise DpolyError(
        f"{name} must be {''.join(f'{word!r} or ' for word in words)}{what} {limits}, not {value!r}."
    )


class Overflow(DpolyError):
    def __str__(self) -> str:
        return (
            "The objective or its gradient is not a finite number, because the arithmetic overflowed. Leave "
            "whitening on, use float64, or rescale the features, the targets and the weights."
        )


class StorageError(DpolyError):
    """The data cannot be read where it is stored."""


class Misjudged(DpolyError):
    """Later rows contradict what the first suggested about `subject`, so an import starts again and does not guess.

    If nothing was guessed, this is an error like any other.
    """

    def __init__(self, message: str, subject: str) -> None:
        super().__init__(message, subject)
        self.subject = subject

    def __str__(self) -> str:
        return self.args[0]


class UnexpectedGap(DpolyError):
    """Features that were loaded without a look at them have a gap, so the fit must first find what to fill in."""
