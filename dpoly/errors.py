"""Errors that are the user's to mend. Each message names the cause and the remedy."""

import importlib
from types import ModuleType


class DpolyError(ValueError):
    """The input, the settings or the surroundings do not allow what was asked."""


class ClusterError(DpolyError):
    """The cluster cannot run the job, or has stopped answering."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DpolyError(
            f"This needs {module}, which cannot be imported ({error}). Install dpoly with its "
            f"'{extra}' extra: pip install '.[{extra}]' in a clone."
        ) from error
