"""An estimator's constructor and its documentation, made from the options that a settings class declares."""

import textwrap
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any, TypeVar

from dpoly.options import Option, Options

E = TypeVar("E", bound=type)


def public_estimator(settings: type[Options], task: str, **own: Option) -> Callable[[E], E]:
    """Gives a class an `__init__` as scikit-learn wants it, with a parameter for each option of the task.

    `own` adds the parameters that are no settings of the fit. Only the first parameter may be given by
    position. The word PARAMETERS in the class's docstring is replaced by their description.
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
        estimator.__doc__ = (estimator.__doc__ or "").replace("PARAMETERS", _described(options, defaults))
        estimator.__module__ = "dpoly"  # Pickles then refer to the class by its public name.
        return estimator

    return decorate


def _described(options: Mapping[str, Option], defaults: Mapping[str, Any]) -> str:
    lines = ["Parameters", "----------"]
    for name, option in options.items():
        lines.append(f"{name} : {option.accepts}, default={defaults[name]!r}")
        lines += textwrap.wrap(option.help, 100, initial_indent="    ", subsequent_indent="    ")
    return "\n    ".join(lines)
