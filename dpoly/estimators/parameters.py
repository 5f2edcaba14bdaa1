"""Generates an estimator's constructor and the documentation of its parameters from a settings class."""

import textwrap
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, cleandoc
from typing import Any, TypeVar

from dpoly.options import Number, Option, Options

E = TypeVar("E", bound=type)


def public_estimator(settings: type[Options], task: str, **own: Option) -> Callable[[E], E]:
    """Return a class decorator that adds a scikit-learn `__init__`, with a parameter for each option of `task`.

    The options are the fields of `settings`, followed by `own`, which holds parameters that only the
    estimator has. Only the first parameter may be given by position. The word PARAMETERS in the class's
    docstring is replaced by a numpy-style section that describes all parameters.
    """
    options = {
        option.parameter or name: option
        for name, option in {**settings.declared(), **own}.items()
        if option.tasks is None or task in option.tasks
    }
    defaults = {name: option.defaults.get(task, option.default) for name, option in options.items()}
    signature = Signature(
        [
            Parameter("self", Parameter.POSITIONAL_OR_KEYWORD),
            *(
                Parameter(
                    name, Parameter.KEYWORD_ONLY if i else Parameter.POSITIONAL_OR_KEYWORD, default=default
                )
                for i, (name, default) in enumerate(defaults.items())
            ),
        ]
    )

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        for name, default in defaults.items():
            setattr(self, name, given.get(name, default))

    __init__.__signature__ = signature  # type: ignore[attr-defined]

    def decorate(estimator: Any) -> Any:
        estimator.__init__, estimator._task, estimator._defaults = __init__, task, defaults
        # Python 3.13 removes a docstring's indentation and earlier versions keep it, so it is removed here.
        docstring = cleandoc(estimator.__doc__ or "")
        estimator.__doc__ = docstring.replace("PARAMETERS", _parameters_section(options, defaults))
        estimator.__module__ = "dpoly"  # Pickles then refer to the class by its public name.
        return estimator

    return decorate


def _parameters_section(options: Mapping[str, Option], defaults: Mapping[str, Any]) -> str:
    """The "Parameters" section of a numpy-style docstring, with one entry for each option."""
    lines = ["Parameters", "----------"]
    for name, option in options.items():
        lines.append(f"{name} : {option.accepts}, default={defaults[name]!r}")
        text = option.help + _range_sentence(option)
        lines += textwrap.wrap(
            text, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
        )
    return "\n".join(lines)


def _range_sentence(option: Option) -> str:
    """A sentence that gives a numeric option's range, or "" if it has no upper limit that a user would meet."""
    accepts = option.accepts
    if not isinstance(accepts, Number) or accepts.high >= 1e9:
        return ""
    spec = ",.0f" if accepts.whole else "g"
    return f" The range is {accepts.low:{spec}} to {accepts.high:{spec}}."
